"""Tiles for cross entropy. Its kernels stream each row once, so a tile need not hold a whole one."""

from __future__ import annotations

from tilewright.kernels.choice import TileChoice
from tilewright.kernels.softmax.tiles import RowTile, row_tile
from tilewright.runtime.targets import Target


@TileChoice
def cross_entropy_tile(target: Target, classes: int, count: int, interleaved: bool, is_double: bool) -> RowTile:
    if target.is_cpu:
        return row_tile(target, classes, count, interleaved, usual=2048, largest=2048, per_thread=1)
    if is_double:
        return row_tile(target, classes, count, interleaved, usual=512, largest=1024, per_thread=4)
    return row_tile(target, classes, count, interleaved, usual=2048, largest=4096, per_thread=8)
