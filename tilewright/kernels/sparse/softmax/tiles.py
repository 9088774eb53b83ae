"""Tiles for softmax over sparse rows."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target


class SparseSoftmaxTile(NamedTuple):
    """A program takes `share` rows and entries, and `entries` of a row at a time."""

    entries: int
    share: int
    warps: int = 1


@TileChoice
def sparse_softmax_tile(target: Target) -> SparseSoftmaxTile:
    return SparseSoftmaxTile(32, share=512) if target.is_cpu else SparseSoftmaxTile(target.warp_size, share=128)
