"""A run's checkpoint: whether it may be written or continued, and what it holds."""

from __future__ import annotations

import hashlib
import os
import tempfile
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from tilewright.checkpoint import FlexCheckpoint
from tilewright.checkpoint.storage.manifest import MANIFEST
from tilewright.checkpoint.values import as_bytes
from tilewright.recipes.errors import TrainingError
from tilewright.recipes.recipe import Samples
from tilewright.recipes.settings import Settings, flag
from tilewright.recipes.trainer import Trainer


@dataclass
class _History:
    """Kept as a tensor, so that the manifest does not grow with the run."""

    losses: list[float] = field(default_factory=list)

    def state_dict(self) -> dict[str, torch.Tensor]:
        return {"losses": torch.tensor(self.losses, dtype=torch.float64)}

    def load_state_dict(self, state: Mapping[str, torch.Tensor]) -> None:
        self.losses = state["losses"].tolist()


class RunCheckpoint:
    """Every rank makes every call. Making one refuses a folder that does not suit `settings`, and writes nothing."""

    def __init__(self, folder: Path, settings: Settings, train: Samples) -> None:
        self._folder = Path(os.path.expanduser(folder))
        if os.path.exists(self._folder) and not os.path.isdir(self._folder):
            raise TrainingError(f"cannot keep a checkpoint in {self._folder}: it is not a folder")
        self._store = FlexCheckpoint(self._folder)
        contents = list(train.contents())
        self._run = {
            "recipe": settings.recipe_name,
            "settings": settings.defining(),
            "data": {"shapes": [list(each.shape) for each in contents], "sha256": digest_of(contents)},
        }
        self.saved_steps = self._check_saved_run(settings) if self._store.exists() else 0
        if settings.eval_only and not self.saved_steps:
            raise TrainingError(f"there is no checkpoint in {self._folder} to evaluate")

    def check_writable(self) -> None:
        if not self.saved_steps and os.path.lexists(self._folder / MANIFEST):
            raise TrainingError(f"cannot write a checkpoint in {self._folder}: it holds another program's {MANIFEST}")
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._folder, buffering=0) as probe:
                probe.write(b"\0")
        except OSError as error:
            cause = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
            raise TrainingError(f"cannot write a checkpoint in {self._folder}: {cause}") from None

    def save(self, model: torch.nn.Module, trainer: Trainer, losses: list[float]) -> None:
        extra = self._run | {"step": len(losses)}
        state = {"history": _History(losses), "scaler": trainer.scaler}
        self._store.save(model, trainer.optimizers, state=state, extra=extra)

    def load(self, model: torch.nn.Module, trainer: Trainer | None = None) -> list[float]:
        """Returns the loss of each step so far."""
        history = _History()
        if trainer is None:
            self._store.load(model, state={"history": history})
        else:
            self._store.load(model, trainer.optimizers, state={"history": history, "scaler": trainer.scaler})
        return history.losses

    def _check_saved_run(self, settings: Settings) -> int:
        """Returns the number of steps that it has done."""
        saved = self._store.extra()
        if not _describes_a_run(saved):
            raise TrainingError(f"{self._folder} holds a checkpoint that `tilewright train` did not write")
        if saved["recipe"] != settings.recipe_name:
            raise TrainingError(f"{self._folder} holds a run of {saved['recipe']}, not of {settings.recipe_name}")
        if not (settings.resume or settings.eval_only):
            raise TrainingError(
                f"{self._folder} already holds a checkpoint, at step {saved['step']}; "
                "add --resume to continue it or --eval-only to test it, or name another folder"
            )
        if settings.resume and (changes := self._changes(saved, settings)):
            raise TrainingError(f"cannot resume the run in {self._folder}: {'; '.join(changes)}")
        if changes := _changed_options(saved, settings, settings.binding_in_tests):
            raise TrainingError(f"cannot test the run in {self._folder}: {'; '.join(changes)}")
        return saved["step"]

    def _changes(self, saved: Mapping[str, Any], settings: Settings) -> list[str]:
        changes = _changed_options(saved, settings, settings.defining())
        if saved["data"] != self._run["data"]:
            changes.append("--data gives other training samples than it did")
        return changes


def digest_of(tensors: Iterable[torch.Tensor]) -> str:
    """A fingerprint of their values, whatever their device and memory format."""
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(as_bytes(tensor).numpy().data)
    return digest.hexdigest()


def _changed_options(saved: Mapping[str, Any], settings: Settings, names: Container[str]) -> list[str]:
    return [
        f"{flag(name)} was {_shown(before)} and is now {_shown(value)}"
        for name, value in settings.defining().items()
        if name in names and (before := saved["settings"].get(name)) != value
    ]


def _shown(value: object) -> object:
    return "not set" if value is None else value


def _describes_a_run(extra: object) -> bool:
    kinds = {"recipe": str, "settings": dict, "data": dict, "step": int}
    return isinstance(extra, dict) and all(isinstance(extra.get(name), kind) for name, kind in kinds.items())
