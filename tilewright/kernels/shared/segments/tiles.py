"""Tiles of the kernels that visit each distinct id."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.sizes import power_of_two
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target

# Ids that a program prepares or marks.
ID_BLOCK = 1024


class SegmentTile(NamedTuple):
    """A program takes `steps` tiles of `rows` distinct ids, and prefetches for the id that is `ahead` places on.

    A piece of a frequent id is summed `piece_rows` at a time.
    """

    rows: int
    columns: int
    steps: int
    ahead: int
    piece_rows: int
    num_warps: int = 4


@TileChoice
def segment_tile(target: Target, width: int) -> SegmentTile:
    if target.is_cpu:
        # Row by row, so that the arithmetic of one overlaps the cache misses of those ahead.
        return SegmentTile(rows=1, columns=power_of_two(width, 16, 128), steps=256, ahead=4, piece_rows=8)
    # Eight elements a thread make one 128-bit load of a 16-bit operand.
    columns = power_of_two(width, 8, 256)
    rows = 4 * target.warp_size * 8 // columns
    return SegmentTile(rows, columns, steps=1, ahead=0, piece_rows=rows)
