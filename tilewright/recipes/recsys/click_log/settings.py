"""The options of `tilewright train recsys` on a click log. Free of torch, like those that all recipes share."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from tilewright.recipes.recsys.settings import DecimalMark
from tilewright.recipes.settings import FLOAT32_MAX, Requirement, Settings

COLUMN_OPTIONS = frozenset(("label", "dense", "categorical", "ignore"))
_WIDTHS = re.compile(r" *[1-9][0-9]{0,5} *(, *[1-9][0-9]{0,5} *)*")


class TableOptimizer(StrEnum):
    ADAGRAD = "adagrad"
    ROWWISE_ADAGRAD = "rowwise-adagrad"
    ADAM = "adam"
    FTRL = "ftrl"


@dataclass(frozen=True, kw_only=True)
class ClickLogSettings(Settings):
    recipe_name = "dlrm"
    # As for ratings: the engines store different things, and the seed chooses the test set.
    incidental = (Settings.incidental - {"engine"}) | COLUMN_OPTIONS | {"decimal"}
    binding_in_tests = frozenset(("engine", "dim", "seed", "bottom_mlp", "top_mlp"))

    # In a second pass, the rows of rare ids learn their few samples by heart.
    epochs: int = 1
    batch_size: int = 1024
    lr: float = 0.002
    dim: int = 16
    decimal: DecimalMark | None = None
    label: str | None = None
    dense: str | None = None
    categorical: str | None = None
    ignore: str | None = None
    shuffle_buffer: int = 2**18
    bottom_mlp: str = "512,256,64"
    top_mlp: str = "512,256"
    optimizer: TableOptimizer = TableOptimizer.ADAGRAD
    table_lr: float = 0.02
    l1: float = 0.0

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        yield "data", self.data is not None, "the file of a click log"
        yield "dim", 1 <= self.dim <= 4096, "from 1 to 4096"
        yield "shuffle_buffer", self.shuffle_buffer >= 1, "at least 1"
        for name in ("bottom_mlp", "top_mlp"):
            yield name, bool(_WIDTHS.fullmatch(getattr(self, name))), "the widths of layers, as in 512,256"
        for name in ("table_lr", "l1"):
            yield name, 0 <= getattr(self, name) <= FLOAT32_MAX, "a finite number in float32, 0 or more"
        yield "l1", self.l1 == 0 or self.optimizer == TableOptimizer.FTRL, "0 without --optimizer ftrl"

    def shuffle_window(self) -> int:
        """The buffer, rounded up to whole batches."""
        return -(-self.shuffle_buffer // self.batch_size) * self.batch_size


def widths_of(layers: str) -> list[int]:
    return [int(each) for each in layers.split(",")]
