"""The norm of gradients, and their scaling. ORDER is "1", "2", "inf" or "other".

A part is the sum of |x| to the power of the order, or for "inf" the largest |x|. Parts are float64, so that they do not
overflow, and so that the order of a table's rows all but never reaches the rounded norm.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.batches import find_slot
from tilewright.kernels.shared.segments import prefetch_segment, segment_range, split_program, sum_segments
from tilewright.kernels.shared.strided import count_tiles, load_tile, locate


@triton.jit
def _power(x, exponent):
    return tl.where(x == 0, x, tl.exp(tl.full((), exponent, tl.float64) * tl.log(tl.where(x == 0, 1, x))))


@triton.jit
def _as_parts(x, order, ORDER: tl.constexpr):
    parts = tl.abs(x.to(tl.float64))
    if ORDER == "2":
        parts *= parts
    elif ORDER == "other":
        parts = _power(parts, order)
    return parts


@triton.jit
def _join(parts, others, ORDER: tl.constexpr):
    if ORDER == "inf":
        joined = math.maximum(parts, others)
    else:
        joined = parts + others
    return joined


@triton.jit
def _join_tile(parts, ORDER: tl.constexpr):
    joined = tl.sum(tl.sum(parts, 1), 0)
    if ORDER == "inf":
        # `tl.max` drops NaN, which the sum keeps.
        joined = tl.where(joined == joined, tl.max(tl.max(parts, 1), 0), joined)
    return joined


@triton.jit
def dense_norm_parts_kernel(
    slots,
    sizes,
    layout,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    parts_ptr,
    order: tl.float64,
    ORDER: tl.constexpr,
):
    starts, size, _, share = find_slot(slots, sizes, INDEX, STEPS * BLOCK_ROWS * BLOCK_COLUMNS)
    parts = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float64)
    first = share * STEPS
    for step in range(tl.minimum(STEPS, count_tiles(size, layout, INDEX, BLOCK_ROWS, BLOCK_COLUMNS) - first)):
        ptrs, masks = locate(starts, size, layout, first + step, BLOCK_ROWS, BLOCK_COLUMNS)
        parts = _join(parts, _as_parts(load_tile(ptrs[0], masks[0], tl.float64), order, ORDER), ORDER)
    tl.store(parts_ptr + tl.program_id(0), _join_tile(parts, ORDER))


@triton.jit
def sparse_norm_parts_kernel(
    segments,
    addends,
    width,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    AHEAD: tl.constexpr,
    parts_ptr,
    order: tl.float64,
    ORDER: tl.constexpr,
):
    share, columns = split_program(width, BLOCK_COLUMNS)
    start, stop = segment_range(segments, share, STEPS * BLOCK_ROWS)
    parts = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float64)
    for first in range(start, stop, BLOCK_ROWS):
        if AHEAD > 0:
            if first + AHEAD < stop:
                prefetch_segment(segments, addends, width, first + AHEAD, columns)
        _, _, total = sum_segments(segments, addends, width, first, stop, columns, BLOCK_ROWS)
        parts = _join(parts, _as_parts(total, order, ORDER), ORDER)
    tl.store(parts_ptr + tl.program_id(0), _join_tile(parts, ORDER))


@triton.jit
def _join_all(parts_ptr, count, ORDER: tl.constexpr, BLOCK: tl.constexpr):
    parts = tl.zeros((1, BLOCK), tl.float64)
    for first in range(0, count, BLOCK):
        offs = first + tl.arange(0, BLOCK)[None, :]
        parts = _join(parts, tl.load(parts_ptr + offs, offs < count, 0), ORDER)
    return _join_tile(parts, ORDER)


@triton.jit
def finish_norm_kernel(
    parts_ptr,
    count,
    joined_ptr,
    norm_ptr,
    factor_ptr,
    order: tl.float64,
    max_norm: tl.float64,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """One program joins all parts into one, and from it finds the norm and the factor that clips."""
    norm = _join_all(parts_ptr, count, ORDER, BLOCK)
    tl.store(joined_ptr, norm)
    if ORDER == "2":
        norm = math.sqrt(norm)
    elif ORDER == "other":
        norm = _power(norm, 1 / tl.full((), order, tl.float64))
    norm = norm.to(norm_ptr.dtype.element_ty)
    tl.store(norm_ptr, norm)
    factor = tl.full((), max_norm, tl.float64) / (norm.to(tl.float64) + tl.full((), 1e-6, tl.float64))
    tl.store(factor_ptr, tl.where(factor > 1, 1, factor))


@triton.jit
def scale_kernel(
    slots,
    sizes,
    layout,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    factor_ptr,
):
    """A slot is a tensor to scale in place, or a destination and its source."""
    starts, size, _, share = find_slot(slots, sizes, INDEX, STEPS * BLOCK_ROWS * BLOCK_COLUMNS)
    dtype: tl.constexpr = tl.float64 if starts[0].dtype.element_ty == tl.float64 else tl.float32
    source: tl.constexpr = len(starts) - 1
    factor = tl.load(factor_ptr).to(dtype)
    if source == 0:
        if factor == 1:
            return
    first = share * STEPS
    for step in range(tl.minimum(STEPS, count_tiles(size, layout, INDEX, BLOCK_ROWS, BLOCK_COLUMNS) - first)):
        ptrs, masks = locate(starts, size, layout, first + step, BLOCK_ROWS, BLOCK_COLUMNS)
        tl.store(ptrs[0], load_tile(ptrs[source], masks[source], dtype) * factor, masks[0])
