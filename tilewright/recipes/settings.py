"""The options of a training run. Free of torch, so that `--help` can show the defaults at once."""

from __future__ import annotations

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

FLOAT32_MAX = 3.4e38


class Engine(StrEnum):
    """Whose layers, loss and optimizer do the work."""

    TILEWRIGHT = "tilewright"
    TORCH = "torch"


class MemoryFormat(StrEnum):
    CHANNELS_LAST = "channels-last"
    CONTIGUOUS = "contiguous"


@dataclass(frozen=True)
class Settings:
    """`batch_size` is the total over all ranks. The learning rate falls in a line from `lr` to zero."""

    data: Path | None = None
    epochs: int = 4
    batch_size: int = 64
    lr: float = 0.05
    momentum: float = 0.9
    seed: int = 0
    device: str = "auto"
    engine: Engine = Engine.TILEWRIGHT
    memory_format: MemoryFormat = MemoryFormat.CHANNELS_LAST
    compile: bool = False
    nproc: int = 1

    def __post_init__(self) -> None:
        for name, is_valid, requirement in (
            ("epochs", self.epochs >= 1, "at least 1"),
            ("batch_size", self.batch_size >= 1, "at least 1"),
            ("lr", 0 <= self.lr <= FLOAT32_MAX, "a finite number in float32, 0 or more"),
            ("momentum", 0 <= self.momentum < 1, "at least 0 and below 1"),
            ("seed", 0 <= self.seed < 2**64, "from 0 to 2**64 - 1"),
            ("nproc", self.nproc >= 1, "at least 1"),
        ):
            if not is_valid:
                raise ValueError(f"{name.replace('_', ' ')} must be {requirement}, not {getattr(self, name)}")
