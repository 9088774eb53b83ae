"""Tiles of the kernels that visit each distinct id."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.choice import TileChoice
from tilewright.kernels.sizes import power_of_two
from tilewright.runtime.targets import Target

# Ids that a program prepares or marks.
ID_BLOCK = 1024


class SegmentTile(NamedTuple):
    """A program takes `steps` tiles of `rows` distinct ids."""

    rows: int
    columns: int
    steps: int
    num_warps: int = 4


@TileChoice
def segment_tile(target: Target, width: int) -> SegmentTile:
    if target.is_cpu:
        # Several rows at once, so that their cache misses overlap.
        return SegmentTile(rows=8, columns=power_of_two(width, 16, 128), steps=16)
    # Eight elements a thread make one 128-bit load of a 16-bit operand.
    columns = power_of_two(width, 8, 256)
    return SegmentTile(rows=4 * target.warp_size * 8 // columns, columns=columns, steps=1)
