"""Tiles for pooling."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.rows import RowTile, gpu_row_tile
from tilewright.kernels.shared.sizes import cdiv, power_of_two
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.limits import row_space
from tilewright.kernels.tiling.space import plane, powers
from tilewright.runtime.targets import Target


class PoolTile(NamedTuple):
    """Columns are channels or positions in an image row. If `phased`, they are one stride apart."""

    rows: int
    columns: int
    warps: int
    phased: bool


@tunable(plane({"rows": powers(1, 512), "columns": powers(8, 512)}, warps="warps", exact=["stride"]))
def pool_tile(target: Target, length: int, stride: int, is_double: bool) -> PoolTile:
    """`stride` columns share a window's gradient, or it is 0 if phases cannot be used."""
    if target.is_cpu:
        columns = power_of_two(cdiv(length, max(stride, 1)), 8, 128)
        return PoolTile(1024 // columns, columns, 1, stride > 0)
    # Each thread has at least 128 bits. A GPU would rather gather than store with a stride.
    columns = power_of_two(length, 8, 128)
    return PoolTile(4 * target.warp_size * (4 if is_double else 8) // columns, columns, 4, False)


@tunable(row_space("area"))
def plane_tile(target: Target, area: int, planes: int, interleaved: bool, is_double: bool) -> RowTile:
    if not target.is_cpu:
        return gpu_row_tile(target, area, planes, interleaved, 1024 if is_double else 2048, 8)
    # Each column keeps a running sum, so a large plane needs more of them to stay accurate.
    if interleaved:
        return (
            RowTile(power_of_two(planes, 16, 256), 1, 1)
            if area <= 256
            else RowTile(power_of_two(planes, 16, 64), 16, 1)
        )
    return RowTile(32, 16, 1) if area <= 256 else RowTile(4, 64, 1)
