"""The limits on tuning that several families share. Sizes in a rule's problem are rounded up."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from tilewright.kernels.tiling.space import WARPS, Rule, Space, holds, powers
from tilewright.runtime.targets import Target

_DOT_SIDES = {"m": powers(16, 512), "n": powers(16, 512), "k": powers(16, 1024)}
_SPLITS = range(1, 1025)
_STAGES = (2, 3, 4, 5)
_LONGEST_GPU_SIDE = 256
_LARGEST_GPU_DOT = 128 * 256
_MOST_PARTIAL_SUMS = 2**26
_LONGEST_WHOLE_ROW = 16384


def dot_fits(target: Target, tile: Any, itemsize: int, epilogue_bytes: int = 0) -> bool:
    """Timing shows that a tile fits one launch. Others, with other layouts and precisions, may pipeline deeper."""
    if target.is_cpu:
        return True
    # Rounding to tf32 takes the operands through shared memory once more.
    stages = tile.stages + (itemsize > 2)
    return (
        max(tile.m, tile.n, tile.k) <= _LONGEST_GPU_SIDE
        and tile.m * tile.n * max(itemsize, 2) <= 2 * _LARGEST_GPU_DOT
        and (tile.stages == 2 or not target.is_amd)
        and (tile.m + tile.n) * tile.k * itemsize * stages + tile.m * tile.n * epilogue_bytes <= target.shared_memory
    )


def splits_fit(tile: Any, outputs: int, summed: int) -> bool:
    return tile.splits == 1 or (tile.splits * tile.k <= summed and tile.splits * outputs <= _MOST_PARTIAL_SUMS)


def dot_space(fits: Rule, *, may_split: bool, exact: Collection[str] = (), **gpu_fields: Sequence[int]) -> Space:
    """For a `DotTile`."""
    fields = {**_DOT_SIDES, "splits": _SPLITS} if may_split else _DOT_SIDES
    return Space(fields, fits, {**gpu_fields, "stages": _STAGES}, exact)


def row_space(length: str) -> Space:
    """For a `RowTile`. `length` names the problem's parameter that counts along a row."""

    def fits(target: Target, tile: Any, problem: Any) -> bool:
        # Each column keeps a running sum, and a long one loses digits.
        if tile.columns < min(16, getattr(problem, length) // 256):
            return False
        if problem.interleaved or problem.is_double:
            return holds(target, tile.rows * tile.columns, tile)
        return holds(target, tile.rows * tile.columns, tile, _LONGEST_WHOLE_ROW)

    return Space({"rows": powers(1, 512), "columns": powers(1, _LONGEST_WHOLE_ROW)}, fits, {"warps": WARPS})
