"""Tiles for sparse max pooling."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.sizes import power_of_two
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target


class SiteTile(NamedTuple):
    """A tap is skipped if none of the `rows` sites has a neighbour there."""

    rows: int
    columns: int
    num_warps: int = 4


@TileChoice
def sparse_pool_tile(target: Target, width: int) -> SiteTile:
    if target.is_cpu:
        return SiteTile(1, 16 if width <= 16 else 64)
    # Eight elements a thread make one 128-bit load of a 16-bit operand.
    columns = power_of_two(width, 8, 256)
    return SiteTile(4 * target.warp_size * 8 // columns, columns)
