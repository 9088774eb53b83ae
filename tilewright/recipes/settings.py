"""The options that every training run has. Free of torch, so that `--help` can show the defaults at once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, fields
from enum import StrEnum
from pathlib import Path
from typing import Any, ClassVar

FLOAT32_MAX = 3.4e38
# A field's name, whether its value is valid, and what it must be.
Requirement = tuple[str, bool, str]


class Engine(StrEnum):
    """Whose layers, loss and optimizer do the work."""

    TILEWRIGHT = "tilewright"
    TORCH = "torch"


class Dtype(StrEnum):
    """What the model computes in. Its weights and gradients are float32 in any case."""

    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


def flag(field: str) -> str:
    return "--" + field.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Settings:
    """A recipe's subclass adds its own options, and may change defaults. `batch_size` is the total over all ranks."""

    recipe_name: ClassVar[str]
    # These may change when a run is resumed, as they affect its rounding at most. Data is compared by content.
    incidental: ClassVar[frozenset[str]] = frozenset(
        ("data", "device", "engine", "compile", "nproc", "checkpoint", "checkpoint_every", "resume", "eval_only")
    )
    # These must be those of the saved run even to test its weights.
    binding_in_tests: ClassVar[frozenset[str]] = frozenset()

    data: Path | None = None
    epochs: int = 4
    batch_size: int = 64
    lr: float = 0.05
    seed: int = 0
    device: str = "auto"
    engine: Engine = Engine.TILEWRIGHT
    dtype: Dtype = Dtype.FLOAT32
    accumulate: int = 1
    compile: bool = False
    nproc: int = 1
    checkpoint: Path | None = None
    checkpoint_every: int | None = None
    resume: bool = False
    eval_only: bool = False

    def __post_init__(self) -> None:
        for name, is_valid, requirement in self.requirements():
            if not is_valid:
                raise ValueError(f"{flag(name)} must be {requirement}, not {getattr(self, name)}")
        for name in ("checkpoint_every", "resume", "eval_only"):
            if getattr(self, name) and self.checkpoint is None:
                raise ValueError(f"{flag(name)} needs --checkpoint DIR")
        for name in ("checkpoint_every", "resume"):
            if getattr(self, name) and self.eval_only:
                raise ValueError(f"--eval-only neither trains nor saves; leave out {flag(name)}")

    def requirements(self) -> Iterator[Requirement]:
        yield "epochs", self.epochs >= 1, "at least 1"
        yield "batch_size", self.batch_size >= 1, "at least 1"
        yield "lr", 0 <= self.lr <= FLOAT32_MAX, "a finite number in float32, 0 or more"
        yield "seed", 0 <= self.seed < 2**64, "from 0 to 2**64 - 1"
        yield "accumulate", 1 <= self.accumulate <= self.batch_size, "from 1 to --batch-size"
        yield "nproc", self.nproc >= 1, "at least 1"
        yield "checkpoint_every", self.checkpoint_every is None or self.checkpoint_every >= 1, "at least 1"

    def defining(self) -> dict[str, Any]:
        """The options that make this run the one it is, as plain values."""
        values = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in self.incidental}
        return {name: str(value) if isinstance(value, StrEnum | Path) else value for name, value in values.items()}
