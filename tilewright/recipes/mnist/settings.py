"""The options of `tilewright train mnist`. Free of torch, like those that all recipes share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

from tilewright.recipes.settings import Requirement, Settings


class MemoryFormat(StrEnum):
    CHANNELS_LAST = "channels-last"
    CONTIGUOUS = "contiguous"


class LabelColumn(StrEnum):
    FIRST = "first"
    LAST = "last"


@dataclass(frozen=True, kw_only=True)
class MnistSettings(Settings):
    recipe_name = "mnist"
    incidental = Settings.incidental | {"memory_format", "label_column"}

    momentum: float = 0.9
    memory_format: MemoryFormat = MemoryFormat.CHANNELS_LAST
    label_column: LabelColumn | None = None

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        yield "momentum", 0 <= self.momentum < 1, "at least 0 and below 1"
