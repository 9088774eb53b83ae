"""Sparse Adam and its variants, which sum each id's gradients and update its row in one pass.

Each has a formula of its own, so that a change to one cannot alter another. A formula returns what to subtract from
the weight, and the new moments.
"""

from typing import Annotated, Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.segments import (
    segment_range,
    split_program,
    sum_segments,
)
from tilewright.kernels.tables.rows import Table, row_pointers, store_weight, touched_rows
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec, Varying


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
def update_rows_kernel(
    weights, means, squares, row_keys_ptr, segments, addends, width,
    salt: tl.int64, grad_factor: tl.float64, shrink: tl.float64, rate: tl.float64, eps: tl.float64,
    beta1: tl.float64, mean_share: tl.float64, beta2: tl.float64, square_share: tl.float64, FORMULA: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = means.start.dtype.element_ty
    share, columns = split_program(width, BLOCK_COLUMNS)
    start, stop = segment_range(segments, share, STEPS * BLOCK_ROWS)
    for first in range(start, stop, BLOCK_ROWS):
        ids, lengths, total = sum_segments(segments, addends, width, first, stop, columns, BLOCK_ROWS)
        mask = (lengths > 0)[:, None] & (columns < width)[None, :]
        weight_ptrs = row_pointers(weights, ids, columns)
        mean_ptrs, square_ptrs = row_pointers(means, ids, columns), row_pointers(squares, ids, columns)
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
        tl.store(mean_ptrs, mean, mask)
        tl.store(square_ptrs, square, mask)
        weight = weight * tl.full((), shrink, dtype) - change
        store_weight(weight_ptrs, weight, mask, ids, lengths, columns, row_keys_ptr, salt)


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
    weight, means, squares = tables
    programs, arguments = touched_rows(plan, weight, ids, grads, row_keys)
    plan.launch(
        update_rows_kernel, (programs,), **arguments, **step._asdict(), means=Table.of(means),
        squares=Table.of(squares), FORMULA=formula,
    )  # fmt: skip
