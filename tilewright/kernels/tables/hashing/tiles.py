"""Tiles of the hash kernels."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target


class RowTile(NamedTuple):
    rows: int
    columns: int
    num_warps: int = 4


@TileChoice
def initial_rows_tile(target: Target) -> RowTile:
    return RowTile(32, 16)
