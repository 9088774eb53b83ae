"""Hugging Face's Trainer, saving to and resuming from a FlexCheckpoint. Transformers is never imported."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tilewright.checkpoint.flex import FlexCheckpoint

_FOLDER = "flex"


class TrainerMixin:
    """Goes before `Trainer` among a class's bases.

    Each `checkpoint-N/flex` then holds the weights, the optimizer and the scheduler, in place of `optimizer.pt` and
    `scheduler.pt`. `resume_options` are arguments of `FlexCheckpoint.load`, such as `rules`.
    """

    def __init__(self, *args: Any, resume_options: Mapping[str, Any] | None = None, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.resume_options = dict(resume_options or {})

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        FlexCheckpoint(Path(output_dir, _FOLDER)).save(self.model, _bare(self.optimizer), **_options(self))

    def _load_from_checkpoint(self: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        """Our weights wait until there is an optimizer, whose state must follow them through any rules."""
        if not Path(resume_from_checkpoint, _FOLDER).exists():
            if self.resume_options:
                raise ValueError(f"resume_options need a FlexCheckpoint, but {resume_from_checkpoint} holds none")
            super()._load_from_checkpoint(resume_from_checkpoint, model)  # type: ignore[misc]

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, _FOLDER).exists():
            super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        else:
            options = _options(self) | self.resume_options
            FlexCheckpoint(Path(checkpoint, _FOLDER)).load(self.model, _bare(self.optimizer), **options)


def _bare(optimizer: Any) -> Any:
    """Without accelerate's wrapper."""
    return getattr(optimizer, "optimizer", optimizer)


def _options(trainer: Any) -> dict[str, Any]:
    """As in Trainer's own files, the frozen base of a peft model is left out."""
    options: dict[str, Any] = {"state": {"scheduler": trainer.lr_scheduler}}
    if getattr(trainer.model, "peft_config", None):
        parameters = trainer.model.named_parameters(remove_duplicate=False)
        options["skip"] = [f'"{name}"' for name, parameter in parameters if not parameter.requires_grad]
    return options
