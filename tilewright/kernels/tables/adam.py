"""Sparse Adam and its variants, which sum each id's gradients and update its row in one pass.

Each has a formula of its own, so that a change to one cannot alter another. A formula returns what to subtract from
the weight, and the new moments.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.touched import find_work, sum_rows
from tilewright.kernels.tables.rows import Updates, matrix_of, number_of, row_pointers, store_weight


class Step(NamedTuple):
    """A share is one minus a beta, taken in float64."""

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
    job, G: tl.constexpr, TILE: tl.constexpr, WEIGHTS: tl.constexpr, MEANS: tl.constexpr, SQUARES: tl.constexpr,
    ROUNDING: tl.constexpr, STEP: tl.constexpr, FORMULA: tl.constexpr,
):  # fmt: skip
    work = find_work(job, G, TILE)
    weights, means, squares = matrix_of(work, WEIGHTS), matrix_of(work, MEANS), matrix_of(work, SQUARES)
    dtype: tl.constexpr = means.start.dtype.element_ty
    grad_factor, shrink = number_of(work, STEP.grad_factor, dtype), number_of(work, STEP.shrink, dtype)
    rate, eps = number_of(work, STEP.rate, dtype), number_of(work, STEP.eps, dtype)
    beta1, mean_share = number_of(work, STEP.beta1, dtype), number_of(work, STEP.mean_share, dtype)
    beta2, square_share = number_of(work, STEP.beta2, dtype), number_of(work, STEP.square_share, dtype)
    columns = work.columns
    for first in range(work.start, work.stop, TILE.rows):
        ids, exists, total = sum_rows(work, first, columns, TILE)
        mask, weight_ptrs = exists[:, None] & (columns < work.width)[None, :], row_pointers(weights, ids, columns)
        mean_ptrs, square_ptrs = row_pointers(means, ids, columns), row_pointers(squares, ids, columns)
        weight = tl.load(weight_ptrs, mask, 0).to(dtype)
        change, mean, square = FORMULA(
            total.to(dtype) * grad_factor, tl.load(mean_ptrs, mask, 0), tl.load(square_ptrs, mask, 0),
            rate, beta1, mean_share, beta2, square_share, eps,
        )  # fmt: skip
        tl.store(mean_ptrs, mean, mask)
        tl.store(square_ptrs, square, mask)
        store_weight(work, weight_ptrs, weight * shrink - change, ids, exists, ROUNDING)


def update_rows(formula: Any, updates: Updates) -> None:
    updates.touched().visit((update_rows_kernel,), updates.groups("MEANS", "SQUARES"), FORMULA=formula)
