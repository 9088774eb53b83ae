"""The gather and scatter that the sparse optimizers share."""

import triton
import triton.language as tl

from tilewright.kernels.shared.hashing import stir
from tilewright.kernels.shared.segments.kernels import (
    prefetch_row,
    prefetch_segment,
    segment_range,
    split_program,
    sum_segments,
)


@triton.jit
def _rounding_noise(keys, columns, salt):
    """24 uniform bits an element, with no state to save. The second mixer's constants are MurmurHash3's."""
    seeds = stir(keys.to(tl.uint64) + tl.cast(salt, tl.uint64))
    bits = (seeds >> 32).to(tl.uint32)[:, None] + (columns.to(tl.uint32) * 0x9E3779B9)[None, :]
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return (bits >> 8).to(tl.int32)


@triton.jit
def _round_stochastically(x, noise, DTYPE: tl.constexpr):
    """One of the two values of DTYPE around a float32, so that the mean is `x`. The result is still float32."""
    bits = x.to(tl.int32, bitcast=True)
    if DTYPE == tl.bfloat16:
        rounded = tl.where(x == x, ((bits + (noise >> 8)) & ~0xFFFF).to(tl.float32, bitcast=True), x)
    else:
        # float16 has 10 bits after the point, and below 2^-14 its values are evenly spaced.
        exponent = tl.maximum((bits >> 23) & 0xFF, 127 - 14) - 10
        spacings = x * ((254 - exponent) << 23).to(tl.float32, bitcast=True)
        below = tl.floor(spacings)
        goes_up = noise.to(tl.float32) < (spacings - below) * 16777216.0
        rounded = tl.where(goes_up, below + 1, below) * (exponent << 23).to(tl.float32, bitcast=True)
    return rounded


@triton.jit
def _row_pointers(table, ids, columns):
    return table[0] + ids[:, None] * table[1] + columns[None, :] * table[2]


@triton.jit
def update_rows_kernel(
    segments,
    addends,
    width,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    AHEAD: tl.constexpr,
    weights,
    means,
    squares,
    row_keys_ptr,
    salt,
    grad_factor: tl.float64,
    shrink: tl.float64,
    rate: tl.float64,
    beta1: tl.float64,
    mean_share: tl.float64,
    beta2: tl.float64,
    square_share: tl.float64,
    eps: tl.float64,
    FORMULA: tl.constexpr,
):
    """Each of the three tables is a pointer and two strides. `salt` stands for the step, in stochastic rounding."""
    dtype: tl.constexpr = means[0].dtype.element_ty
    stored: tl.constexpr = weights[0].dtype.element_ty
    share, columns = split_program(width, BLOCK_COLUMNS)
    start, stop = segment_range(segments, share, STEPS * BLOCK_ROWS)
    for first in range(start, stop, BLOCK_ROWS):
        if AHEAD > 0:
            if first + AHEAD < stop:
                later = prefetch_segment(segments, addends, width, first + AHEAD, columns)
                prefetch_row(weights[0] + later * weights[1], columns, weights[2], width)
                prefetch_row(means[0] + later * means[1], columns, means[2], width)
                prefetch_row(squares[0] + later * squares[1], columns, squares[2], width)
        ids, lengths, total = sum_segments(segments, addends, width, first, stop, columns, BLOCK_ROWS)
        mask = (lengths > 0)[:, None] & (columns < width)[None, :]
        weight_ptrs = _row_pointers(weights, ids, columns)
        mean_ptrs, square_ptrs = _row_pointers(means, ids, columns), _row_pointers(squares, ids, columns)
        weight = tl.load(weight_ptrs, mask, 0).to(dtype)
        change, mean, square = FORMULA(
            total.to(dtype) * tl.full((), grad_factor, dtype),
            tl.load(mean_ptrs, mask, 0),
            tl.load(square_ptrs, mask, 0),
            tl.full((), rate, dtype),
            tl.full((), beta1, dtype),
            tl.full((), mean_share, dtype),
            tl.full((), beta2, dtype),
            tl.full((), square_share, dtype),
            tl.full((), eps, dtype),
        )
        weight = weight * tl.full((), shrink, dtype) - change
        if stored != dtype:
            keys = ids
            if row_keys_ptr is not None:
                keys = tl.load(row_keys_ptr + ids, lengths > 0, 0)
            weight = _round_stochastically(weight, _rounding_noise(keys, columns, salt), stored)
        tl.store(mean_ptrs, mean, mask)
        tl.store(square_ptrs, square, mask)
        tl.store(weight_ptrs, weight, mask)
