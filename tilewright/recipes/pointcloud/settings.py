"""The options of `tilewright train pointcloud`. Free of torch, like those that all recipes share."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.recipes.settings import Requirement, Settings

MOST_RESOLUTION = 4096


@dataclass(frozen=True, kw_only=True)
class PointCloudSettings(Settings):
    recipe_name = "pointcloud"
    incidental = Settings.incidental | {"bin_columns"}
    binding_in_tests = frozenset({"resolution"})

    epochs: int = 2
    batch_size: int = 32
    lr: float = 0.01
    resolution: int = 16
    bin_columns: int | None = None

    def requirements(self) -> Iterator[Requirement]:
        yield from super().requirements()
        yield "resolution", 2 <= self.resolution <= MOST_RESOLUTION, f"from 2 to {MOST_RESOLUTION}"
        yield "bin_columns", self.bin_columns is None or self.bin_columns >= 3, "at least 3"
