"""Tiles of the elementwise kernels. Each has few possible shapes, since every shape is compiled separately."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.sizes import cdiv, power_of_two
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.limits import MAP, SUM
from tilewright.runtime.targets import Target

_WARPS = 4
_CPU_SUM_TILE = 2048
# A CPU reads a whole tile of one operand before the next. Short tiles keep all of the streams from memory busy.
_CPU_STREAM = 256
# Less work than this is not worth waking a thread for.
CPU_PROGRAM = 16384
# Rounding errors grow with the length of a chain of additions.
_LONGEST_CHAIN = 64
_NOT_WORTH_SPLITTING = 32


class MapTile(NamedTuple):
    """A program takes `steps` tiles."""

    rows: int
    columns: int
    steps: int
    num_warps: int = _WARPS


class SumTile(NamedTuple):
    """A program adds up `steps_per_split` tiles."""

    kept: int
    summed: int
    steps_per_split: int
    num_warps: int = _WARPS


def _gpu_elements(target: Target, itemsize: int) -> int:
    """Two 128-bit loads a thread."""
    return _WARPS * target.warp_size * 32 // itemsize


def _width(columns: int, elements: int) -> int:
    """A short row fits one tile. A long one is cut so that its last, partial tile is a small part of it."""
    if columns <= 32:
        return 4 if columns <= 4 else power_of_two(columns, 16)
    if columns >= 4 * elements:
        return elements
    return 256 if columns >= 1024 or columns % 256 == 0 else 64


@tunable(MAP)
def map_tile(target: Target, columns: int, single_row: bool, transposes: bool, itemsize: int) -> MapTile:
    if transposes:
        elements = 1024 if target.is_cpu else _gpu_elements(target, itemsize)
        width = _width(min(columns, 32), elements)
    else:
        elements = _CPU_STREAM if target.is_cpu else _gpu_elements(target, itemsize)
        width = elements if single_row else _width(columns, elements)
    return MapTile(elements // width, width, CPU_PROGRAM // elements if target.is_cpu else 1)


@tunable(SUM)
def sum_tile(
    target: Target, kept: int, summed: int, outer_kept: int, outer_summed: int, sums_columns: bool, itemsize: int
) -> SumTile:
    """A CPU's thread count plays no part, so it cannot change the order of a sum."""
    elements = _CPU_SUM_TILE if target.is_cpu else _gpu_elements(target, itemsize)
    if sums_columns:
        block_kept = 1024 if target.is_cpu and kept >= 2048 else min(_width(kept, elements), 256)
        block_summed = elements // block_kept
    else:
        block_summed = elements if kept == 1 else _width(summed, elements)
        block_kept = elements // block_summed
    steps = outer_summed * cdiv(summed, block_summed)
    splits = (
        1
        if target.is_cpu or steps <= _NOT_WORTH_SPLITTING
        else cdiv(4 * target.processors, outer_kept * cdiv(kept, block_kept))
    )
    return SumTile(block_kept, block_summed, min(max(cdiv(steps, splits), 8), _LONGEST_CHAIN))
