"""The sparse optimizers, which sum each id's gradients and update its row in one pass.

Each has a formula of its own, so that a change to one cannot alter another. A formula returns what to subtract from
the weight, and the new moments.
"""

from typing import Annotated, Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.hashing import stir
from tilewright.kernels.shared.segments import (
    segment_range,
    sort_into_segments,
    split_program,
    sum_segments,
)
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec, Varying


class Table(NamedTuple):
    start: Spec
    row_stride: int
    column_stride: int


class Step(NamedTuple):
    """`salt` stands for the step, in stochastic rounding. A share is one minus a beta, taken in float64."""

    salt: int
    grad_factor: float
    shrink: float
    rate: float
    eps: float
    beta1: float
    mean_share: float
    beta2: float
    square_share: float


@triton.jit
def sparse_adam(grad, mean, square, rate, beta1, mean_share, beta2, square_share, eps):
    mean += mean_share * (grad - mean)
    square += square_share * (grad * grad - square)
    return rate * math.divide(mean, math.sqrt(square) + eps), mean, square


@triton.jit
def async_adam(grad, mean, square, rate, beta1, mean_share, beta2, square_share, eps):
    mean += mean_share * (grad - mean)
    square += square_share * (grad * grad - square)
    return rate * math.divide(mean, math.sqrt(square) + eps), mean, square


@triton.jit
def async_rmsprop(grad, mean, square, rate, beta1, mean_share, beta2, square_share, eps):
    square = beta2 * square + square_share * grad * grad
    mean = beta1 * mean + math.divide(rate * grad, math.sqrt(square + eps))
    return mean, mean, square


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
    return table.start + ids[:, None] * table.row_stride + columns[None, :] * table.column_stride


@triton.jit
def update_rows_kernel(
    weights, means, squares, row_keys_ptr, segments, addends, width,
    salt: tl.int64, grad_factor: tl.float64, shrink: tl.float64, rate: tl.float64, eps: tl.float64,
    beta1: tl.float64, mean_share: tl.float64, beta2: tl.float64, square_share: tl.float64, FORMULA: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = means.start.dtype.element_ty
    stored: tl.constexpr = weights.start.dtype.element_ty
    share, columns = split_program(width, BLOCK_COLUMNS)
    start, stop = segment_range(segments, share, STEPS * BLOCK_ROWS)
    for first in range(start, stop, BLOCK_ROWS):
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


def salt_of(step: int) -> int:
    """The golden ratio spreads the steps over the positive int64."""
    return (step * 0x9E3779B97F4A7C15) % 2**62 | 2**62 | 1


@planned
def update_rows(
    plan: Plan,
    formula: Any,
    tables: list[Spec],
    ids: Varying,
    grads: Varying,
    row_keys: Spec | None,
    step: Annotated[Step, Scalar],
) -> None:
    """`tables` are the weight and its two moments. They and `grads` are 2-D, and none is empty."""
    weight = tables[0]
    weights, means, squares = (Table(table, *table.strides) for table in tables)
    programs, arguments = sort_into_segments(plan, ids, grads, len(weight))
    plan.launch(
        update_rows_kernel, (programs,), **arguments, **step._asdict(), weights=weights, means=means, squares=squares,
        row_keys_ptr=plan.contiguous(row_keys) if row_keys is not None and weight.itemsize == 2 else None,
        FORMULA=formula,
    )  # fmt: skip
