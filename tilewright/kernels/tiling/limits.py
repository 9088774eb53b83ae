"""The limits within which the dense kernels may be tuned. Sizes in a rule's problem are rounded up."""

from __future__ import annotations

from typing import Any

from tilewright.kernels.tiling.space import WARPS, Space, holds, plane, powers
from tilewright.runtime.targets import Target

_DOT_SIDES = {"m": powers(16, 512), "n": powers(16, 512), "k": powers(16, 1024)}
_SPLITS = range(1, 1025)
_STAGES = (2, 3, 4, 5)
_LONGEST_GPU_SIDE = 256
_LARGEST_GPU_DOT = 128 * 256
_SMALLEST_DOT_FOR_8_WARPS = 64 * 128
_MOST_PARTIAL_SUMS = 2**26
_LONGEST_WHOLE_ROW = 16384


def _dot_fits(target: Target, tile: Any, itemsize: int, epilogue_bytes: int = 0) -> bool:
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


def _splits_fit(tile: Any, outputs: int, summed: int) -> bool:
    return tile.splits == 1 or (tile.splits * tile.k <= summed and tile.splits * outputs <= _MOST_PARTIAL_SUMS)


def _gemm_fits(target: Target, tile: Any, problem: Any) -> bool:
    itemsize = problem.dtype.itemsize
    if not _splits_fit(tile, problem.batch * problem.m * problem.n, problem.k):
        return False
    if target.is_cpu:
        return True
    if tile.warps == 8 and tile.m * tile.n < _SMALLEST_DOT_FOR_8_WARPS:
        return False
    if not tile.persistent:
        return _dot_fits(target, tile, itemsize)
    may_stay = target.has_tma and problem.aligned and itemsize == 2 and problem.batch == tile.splits == 1
    # It stores through shared memory while it loads. A fused epilogue may have two outputs, both float32.
    return may_stay and _dot_fits(target, tile, itemsize, 8 if problem.fused else itemsize)


def _conv_fits(target: Target, tile: Any, problem: Any) -> bool:
    return _dot_fits(target, tile, problem.dtype.itemsize)


def _conv_weight_grad_fits(target: Target, tile: Any, problem: Any) -> bool:
    outputs = problem.groups * problem.width * problem.runs * problem.run
    return _splits_fit(tile, outputs, problem.pixels) and _conv_fits(target, tile, problem)


def _map_fits(target: Target, tile: Any, problem: Any) -> bool:
    return (tile.rows == 1 or not problem.single_row) and holds(target, tile.rows * tile.columns, tile)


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


GEMM = Space(
    _DOT_SIDES | {"splits": _SPLITS}, _gemm_fits, {"warps": (4, 8), "stages": _STAGES, "persistent": (False, True)}
)
# Convolutions stay at 4 warps.
CONV = Space(_DOT_SIDES, _conv_fits, {"stages": _STAGES}, exact=["runs"])
CONV_WEIGHT_GRAD = Space(_DOT_SIDES | {"splits": _SPLITS}, _conv_weight_grad_fits, {"stages": _STAGES}, exact=["runs"])
# `taps` must divide the window's, and the default `splits` keep sums short, so neither is tuned.
DEPTHWISE_SIDES = {"pixels": powers(2, 256), "channels": powers(8, 256)}
MAP = Space(
    {"rows": powers(1, 1024), "columns": powers(4, 4096), "steps": powers(1, 512)}, _map_fits, {"num_warps": WARPS}
)
# Longer chains of additions would round more.
SUM = plane({"kept": powers(1, 2048), "summed": powers(1, 4096)}, warps="num_warps", steps_per_split=range(8, 65))
UPDATE = Space(
    {"block": powers(64, 4096), "steps": powers(1, 1024), "slots": powers(4, 32)},
    lambda target, tile, problem: holds(target, tile.block, tile),
    {"num_warps": WARPS},
)
