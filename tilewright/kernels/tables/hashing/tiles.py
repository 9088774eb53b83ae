"""Tiles of the hash kernels."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target


class KeyTile(NamedTuple):
    """All `keys` of a program probe until the last is done, so a larger tile wastes more lanes."""

    keys: int
    num_warps: int
    wide_loads: bool


class RowTile(NamedTuple):
    rows: int
    columns: int
    num_warps: int = 4


@TileChoice
def key_tile(target: Target) -> KeyTile:
    return KeyTile(32, 1, False) if target.is_cpu else KeyTile(2 * target.warp_size, 2, True)


@TileChoice
def initial_rows_tile(target: Target) -> RowTile:
    return RowTile(32, 16)
