"""Tiles for lookups. Each row of a tile lies somewhere else in the table, so all of them are fetched at once."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.sizes import power_of_two
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.space import plane, powers
from tilewright.runtime.targets import Target


class LookupTile(NamedTuple):
    rows: int
    columns: int
    warps: int


@tunable(plane({"rows": powers(1, 256), "columns": powers(4, 1024)}, warps="warps"))
def lookup_tile(target: Target, width: int) -> LookupTile:
    if target.is_cpu:
        columns = power_of_two(width, 8, 256)
        return LookupTile(min(64, 4096 // columns), columns, 1)
    columns = power_of_two(width, 8, 512)
    return LookupTile(2048 // columns, columns, 4)
