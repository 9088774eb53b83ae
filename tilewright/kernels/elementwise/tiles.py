"""Tiles of the elementwise kernels. Each has few possible shapes, since every shape is compiled separately."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.choice import TileChoice
from tilewright.kernels.sizes import cdiv
from tilewright.runtime.targets import Target

_WARPS = 4
_CPU_ELEMENTS = 4096
# Rounding errors grow with the length of a chain of additions.
_LONGEST_CHAIN = 64


class MapTile(NamedTuple):
    rows: int
    columns: int
    num_warps: int = _WARPS


class SumTile(NamedTuple):
    """A program adds up `steps_per_split` tiles."""

    kept: int
    summed: int
    steps_per_split: int
    num_warps: int = _WARPS


def _elements(target: Target, itemsize: int) -> int:
    """On a GPU, two 128-bit loads a thread."""
    return _CPU_ELEMENTS if target.is_cpu else _WARPS * target.warp_size * 32 // itemsize


def _width(columns: int, elements: int) -> int:
    """A short row fits one tile. A long one is cut so that its last, partial tile is a small part of it."""
    for width, longest_row in ((4, 4), (16, 16), (32, 32), (64, 511), (256, 4 * elements - 1)):
        if columns <= longest_row:
            return width
    return elements


@TileChoice
def map_tile(target: Target, columns: int, single_row: bool, transposes: bool, itemsize: int) -> MapTile:
    elements = _elements(target, itemsize)
    width = elements if single_row else _width(min(columns, 64) if transposes else columns, elements)
    return MapTile(elements // width, width)


@TileChoice
def sum_tile(
    target: Target, kept: int, summed: int, outer_kept: int, outer_summed: int, sums_columns: bool, itemsize: int
) -> SumTile:
    """A CPU's thread count plays no part, so it cannot change the order of a sum."""
    elements = _elements(target, itemsize) // (2 if target.is_cpu else 1)
    if sums_columns:
        block_kept = 1024 if target.is_cpu and kept >= 2048 else _width(min(kept, 512), elements)
        block_summed = elements // block_kept
    else:
        block_summed = elements if kept == 1 else _width(summed, elements)
        block_kept = elements // block_summed
    steps = outer_summed * cdiv(summed, block_summed)
    splits = 1 if target.is_cpu else cdiv(4 * target.processors, outer_kept * cdiv(kept, block_kept))
    return SumTile(block_kept, block_summed, min(max(cdiv(steps, splits), 8), _LONGEST_CHAIN))
