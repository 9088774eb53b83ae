"""Tiles for pooling."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.choice import TileChoice
from tilewright.kernels.sizes import power_of_two
from tilewright.kernels.softmax.tiles import RowTile, row_tile
from tilewright.runtime.targets import Target


class PoolTile(NamedTuple):
    """Columns are channels or positions in an image row. If `phased`, they are one stride apart."""

    rows: int
    columns: int
    warps: int
    phased: bool


@TileChoice
def pool_tile(target: Target, length: int, stride: int, item_bytes: int) -> PoolTile:
    """`stride` columns share a window's gradient, or it is 0 if phases cannot be used."""
    if target.is_cpu:
        columns = power_of_two(-(-length // max(stride, 1)), 8, 128)
        return PoolTile(2048 // columns, columns, 1, stride > 0)
    # Each thread stores 128 bits. A GPU would rather gather than store with a stride.
    columns = power_of_two(length, 8, 128)
    return PoolTile(4 * target.warp_size * 16 // item_bytes // columns, columns, 4, False)


@TileChoice
def plane_tile(target: Target, area: int, planes: int, interleaved: bool, is_double: bool) -> RowTile:
    elements = 1024 if is_double and not target.is_cpu else 2048
    return row_tile(target, area, planes, interleaved, usual=elements, largest=elements, per_thread=8)
