"""The sum that undoes a broadcast."""

from math import gcd, inf, prod
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.strided import (
    SHORT,
    WARPS,
    Dimension,
    broadcast_strides,
    collapse,
    dimensions_of,
    gpu_elements,
    sizes_of,
    strided_offset,
    strides_of,
    tile_width,
)
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv, index_type, power_of_two
from tilewright.kernels.tiling.space import plane, powers
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Sizes, Spec
from tilewright.runtime.targets import Target

_CPU_SUM_TILE = 2048
# Rounding errors grow with the length of a chain of additions.
_LONGEST_CHAIN = 64
_NOT_WORTH_SPLITTING = 32
_LONG_ROW = 512
_MANY_ROWS = 4096


class Walk(NamedTuple):
    """The dimension that a tile spans, and the outer ones, innermost first. `stride` is the input's."""

    size: int
    stride: int
    out_stride: int
    outer_sizes: Sizes
    outer_strides: Sizes
    outer_out_strides: Sizes


@triton.jit(do_not_specialize=["steps", "steps_per_split"])
def sum_kernel(
    out_ptr, x_ptr, kept, summed, steps, steps_per_split, split_stride,
    AXIS: tl.constexpr, INDEX: tl.constexpr, BLOCK_KEPT: tl.constexpr, BLOCK_SUMMED: tl.constexpr,
):  # fmt: skip
    """A tile spans one kept and one summed dimension, the latter along `AXIS`. Each split writes sums of its own."""
    program = tl.program_id(0).to(INDEX)
    kept_tiles, summed_tiles = math.cdiv(kept.size, BLOCK_KEPT), math.cdiv(summed.size, BLOCK_SUMMED)
    splits = math.cdiv(steps, steps_per_split)
    offs_kept = program % kept_tiles * BLOCK_KEPT + tl.arange(0, BLOCK_KEPT)
    split = program // kept_tiles % splits
    outer = program // kept_tiles // splits

    x_ptr += strided_offset(outer, kept.outer_sizes, kept.outer_strides)
    kept_index = tl.expand_dims(offs_kept, AXIS)
    lanes = tl.expand_dims(tl.arange(0, BLOCK_SUMMED), 1 - AXIS)
    total = math.widen(tl.zeros((kept_index + lanes).shape, x_ptr.dtype.element_ty))
    first = split * steps_per_split
    for step in range(tl.minimum(steps_per_split, steps - first)):
        position = first + step
        summed_index = position % summed_tiles * BLOCK_SUMMED + lanes
        start = x_ptr + strided_offset(position // summed_tiles, summed.outer_sizes, summed.outer_strides)
        mask = (kept_index < kept.size) & (summed_index < summed.size)
        total += math.widen(tl.load(start + kept_index * kept.stride + summed_index * summed.stride, mask, other=0))

    out_ptr += split * split_stride + strided_offset(outer, kept.outer_sizes, kept.outer_out_strides)
    tl.store(out_ptr + offs_kept * kept.out_stride, tl.sum(total, AXIS), offs_kept < kept.size)


class SumTile(NamedTuple):
    """A program adds up `steps_per_split` tiles."""

    kept: int
    summed: int
    steps_per_split: int
    num_warps: int = WARPS


_SIDES = {"kept": powers(1, 2048), "summed": powers(1, 4096)}


@tunable(plane(_SIDES, warps="num_warps", steps_per_split=range(8, _LONGEST_CHAIN + 1)))
def sum_tile(
    target: Target, kept: int, summed: int, outer_kept: int, outer_summed: int, sums_columns: bool, itemsize: int
) -> SumTile:
    """A CPU's thread count plays no part, so it cannot change the order of a sum."""
    elements = _CPU_SUM_TILE if target.is_cpu else gpu_elements(target, itemsize)
    if sums_columns:
        block_kept = 1024 if target.is_cpu and kept >= 2048 else min(tile_width(kept, elements), 256)
        block_summed = elements // block_kept
    else:
        block_summed = elements if kept == 1 else tile_width(summed, elements)
        block_kept = elements // block_summed
    steps = outer_summed * cdiv(summed, block_summed)
    splits = (
        1
        if target.is_cpu or steps <= _NOT_WORTH_SPLITTING
        else cdiv(4 * target.processors, outer_kept * cdiv(kept, block_kept))
    )
    return SumTile(block_kept, block_summed, min(max(cdiv(steps, splits), 8), _LONGEST_CHAIN))


def sum_into(plan: Plan, out: Spec, x: Spec) -> None:
    """Sum `x` over the dimensions along which the contiguous `out` broadcasts to it."""
    if not x.numel():
        plan.fill(out, 0)
        return
    dimensions = dimensions_of(x.shape, [x.strides, broadcast_strides(out, x.ndim)])
    kept = _walk(collapse(each for each in dimensions if each.strides[1]))
    summed = _walk(collapse(each for each in dimensions if not each.strides[1]))
    # Short adjacent rows are read `folds` at a time, as one long row, which leaves that many sums for each column.
    folds, rows_are_adjacent = 1, kept.stride == kept.out_stride == 1 and summed.stride == kept.size
    if rows_are_adjacent and not kept.outer_sizes and summed.size >= _MANY_ROWS:
        folds = gcd(summed.size, power_of_two(_LONG_ROW // kept.size))
        kept = kept._replace(size=kept.size * folds)
        summed = summed._replace(size=summed.size // folds, stride=kept.size)
    sums_columns = (kept.stride or inf) <= (summed.stride or inf) and kept.size > 1
    outer_kept, outer_summed = prod(kept.outer_sizes), prod(summed.outer_sizes)
    tile = sum_tile(plan.target, kept.size, summed.size, outer_kept, outer_summed, sums_columns, x.itemsize)
    steps = outer_summed * cdiv(summed.size, tile.summed)
    splits = cdiv(steps, tile.steps_per_split)
    partials = splits * folds
    sums = out if partials == 1 else plan.empty((partials, *out.shape), accumulator_dtype(x.dtype))
    plan.launch(
        sum_kernel,
        (cdiv(kept.size, tile.kept) * splits * outer_kept,),
        out_ptr=sums,
        x_ptr=x,
        kept=kept,
        summed=summed,
        steps=steps,
        steps_per_split=tile.steps_per_split,
        split_stride=out.numel() * folds,
        AXIS=0 if sums_columns else 1,
        INDEX=index_type(x, sums),
        BLOCK_KEPT=tile.kept,
        BLOCK_SUMMED=tile.summed,
        num_warps=tile.num_warps,
    )
    if partials > 1:
        sum_into(plan, out, sums)


def _walk(dimensions: list[Dimension]) -> Walk:
    sizes = sizes_of(dimensions := dimensions or [Dimension(1, (0, 0))])
    size, (stride, out_stride) = dimensions.pop(0 if sizes[0] >= SHORT else sizes.index(max(sizes)))
    return Walk(size, stride, out_stride, sizes_of(dimensions), strides_of(dimensions, 0), strides_of(dimensions, 1))
