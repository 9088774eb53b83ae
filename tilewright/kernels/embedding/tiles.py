"""Tiles for lookups. Each row of a tile lies somewhere else in the table, so all of them are fetched at once."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.choice import tunable
from tilewright.kernels.sizes import power_of_two
from tilewright.kernels.space import plane, powers
from tilewright.runtime.targets import Target

_SPACE = plane({"rows": powers(1, 256), "columns": powers(4, 1024)}, warps="warps")


class LookupTile(NamedTuple):
    rows: int
    columns: int
    warps: int


@tunable(_SPACE)
def lookup_tile(target: Target, width: int) -> LookupTile:
    if target.is_cpu:
        columns = power_of_two(width, 8, 256)
        return LookupTile(min(64, 4096 // columns), columns, 1)
    columns = power_of_two(width, 8, 512)
    return LookupTile(2048 // columns, columns, 4)


@tunable(_SPACE)
def bag_tile(target: Target, width: int) -> LookupTile:
    """Its rows are bags. They advance together, so fewer of them wait less for the longest."""
    columns = power_of_two(width, 8, 256)
    if target.is_cpu:
        return LookupTile(16 if columns <= 64 else 8, columns, 1)
    return LookupTile(8 * target.warp_size * 2 // columns, columns, 2)
