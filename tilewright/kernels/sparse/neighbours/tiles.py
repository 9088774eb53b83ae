"""Tiles of the neighbour tables."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target

# Sites whose sort keys one program makes.
KEY_BLOCK = 256


class TableTile(NamedTuple):
    """The `sites` of a tile share its list of taps. Every convolution that reads the table has tiles this high."""

    sites: int


@TileChoice
def table_tile(target: Target) -> TableTile:
    # A CPU's dot skips absent rows by itself, and packs the weights once for each tile and tap.
    return TableTile(256 if target.is_cpu else 64)
