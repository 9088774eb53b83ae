"""Tiles for bags."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.sizes import power_of_two
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target


class BagTile(NamedTuple):
    """A program takes `steps` bags, and `rows` ids of each at a time. It prefetches the row `ahead` ids on, if any."""

    rows: int
    columns: int
    steps: int
    ahead: int
    warps: int


@TileChoice
def bag_tile(target: Target, width: int) -> BagTile:
    columns = power_of_two(width, 8, 256)
    if target.is_cpu:
        # One row at a time wastes nothing on bags of uneven length, and prefetching keeps several in flight.
        return BagTile(rows=1, columns=columns, steps=32, ahead=16, warps=1)
    # A warp to a bag. Eight elements a thread make one 128-bit load of a 16-bit table.
    return BagTile(rows=max(2, 8 * target.warp_size // columns), columns=columns, steps=1, ahead=0, warps=1)
