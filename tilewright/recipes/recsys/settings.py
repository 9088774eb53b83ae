"""The options of `tilewright train recsys`. Free of torch, like those that all recipes share."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from tilewright.recipes.settings import Requirement, Settings


class DecimalMark(StrEnum):
    POINT = "point"
    COMMA = "comma"


@dataclass(frozen=True, kw_only=True)
class RecsysSettings(Settings):
    recipe_name = "recsys"
    # The engines store different things: rows by key, or by a number that only this data gives meaning to.
    incidental = (Settings.incidental - {"engine"}) | {"columns", "decimal"}
    # Another seed would split the data anew, and test on samples that were trained on.
    binding_in_tests = frozenset(("engine", "dim", "seed"))

    epochs: int = 4
    batch_size: int = 1024
    lr: float = 0.02
    dim: int = 32
    threshold: float | None = None
    columns: str | None = None
    decimal: DecimalMark | None = None

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        yield "dim", 1 <= self.dim <= 4096, "from 1 to 4096"
        yield "threshold", self.threshold is None or math.isfinite(self.threshold), "a finite number"
        names = self.column_names()
        is_valid = names is None or (len(names) == len(set(names)) == 3 and all(names))
        yield "columns", is_valid, "three different names or numbers, as in user,item,rating or 2,1,4"

    def column_names(self) -> list[str] | None:
        return None if self.columns is None else [each.strip() for each in self.columns.split(",")]
