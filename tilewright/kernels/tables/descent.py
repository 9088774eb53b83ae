"""SGD, Adagrad and FTRL on the touched rows of tables. Each sums an id's gradients, and updates its row in one pass.

A stored sum of squares lacks the `initial` value, if one is given: a hash table's state starts at zero for a new key.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.touched import find_work, sum_rows
from tilewright.kernels.tables.rows import Updates, matrix_of, number_of, row_pointers, store_weight


class SgdStep(NamedTuple):
    rate: float


@triton.jit
def sgd_rows_kernel(
    job, G: tl.constexpr, TILE: tl.constexpr, WEIGHTS: tl.constexpr, ROUNDING: tl.constexpr, STEP: tl.constexpr
):
    work = find_work(job, G, TILE)
    weights, columns = matrix_of(work, WEIGHTS), work.columns
    dtype: tl.constexpr = tl.float64 if weights.start.dtype.element_ty == tl.float64 else tl.float32
    rate = number_of(work, STEP.rate, dtype)
    for first in range(work.start, work.stop, TILE.rows):
        ids, exists, total = sum_rows(work, first, columns, TILE)
        mask, weight_ptrs = exists[:, None] & (columns < work.width)[None, :], row_pointers(weights, ids, columns)
        weight = tl.load(weight_ptrs, mask, 0).to(dtype) - rate * total.to(dtype)
        store_weight(work, weight_ptrs, weight, ids, exists, ROUNDING)


def sgd_rows(updates: Updates) -> None:
    updates.touched().visit((sgd_rows_kernel,), updates.groups())


class AdagradStep(NamedTuple):
    grad_factor: float
    shrink: float
    rate: float
    eps: float
    initial: float


@triton.jit
def _add_mean_squares(sums, ids, exists, squares, width):
    ptrs = sums.start + ids * sums.row_stride
    total = tl.load(ptrs, exists, 0) + math.divide(squares, tl.zeros_like(squares) + width)
    tl.store(ptrs, total, exists)
    return total


@triton.jit
def mean_squares_kernel(
    job, G: tl.constexpr, TILE: tl.constexpr, WEIGHTS: tl.constexpr, SUMS: tl.constexpr, ROUNDING: tl.constexpr,
    STEP: tl.constexpr, ROWWISE: tl.constexpr, IS_SUMMED: tl.constexpr,
):  # fmt: skip
    """For rows that are wider than a tile. The program of the first columns takes them all."""
    ROWS: tl.constexpr = TILE.rows
    work = find_work(job, G, TILE)
    sums = matrix_of(work, SUMS)
    dtype: tl.constexpr = sums.start.dtype.element_ty
    grad_factor = number_of(work, STEP.grad_factor, dtype)
    for first in range(work.start, tl.where(tl.min(work.columns) == 0, work.stop, work.start), ROWS):
        ids, exists, squares = tl.zeros((ROWS,), tl.int64), tl.zeros((ROWS,), tl.int1), tl.zeros((ROWS,), dtype)
        for column in range(0, work.width, TILE.columns):
            ids, exists, total = sum_rows(work, first, column + work.columns, TILE)
            grad = total.to(dtype) * grad_factor
            squares += tl.sum(grad * grad, 1)
        _add_mean_squares(sums, ids, exists, squares, work.width)


@triton.jit
def adagrad_rows_kernel(
    job, G: tl.constexpr, TILE: tl.constexpr, WEIGHTS: tl.constexpr, SUMS: tl.constexpr, ROUNDING: tl.constexpr,
    STEP: tl.constexpr, ROWWISE: tl.constexpr, IS_SUMMED: tl.constexpr,
):  # fmt: skip
    """With IS_SUMMED, the rows' sums already hold this step's squares."""
    work = find_work(job, G, TILE)
    weights, sums, columns = matrix_of(work, WEIGHTS), matrix_of(work, SUMS), work.columns
    dtype: tl.constexpr = sums.start.dtype.element_ty
    grad_factor, shrink = number_of(work, STEP.grad_factor, dtype), number_of(work, STEP.shrink, dtype)
    rate, eps = number_of(work, STEP.rate, dtype), number_of(work, STEP.eps, dtype)
    initial = number_of(work, STEP.initial, dtype)
    for first in range(work.start, work.stop, TILE.rows):
        ids, exists, total = sum_rows(work, first, columns, TILE)
        mask, weight_ptrs = exists[:, None] & (columns < work.width)[None, :], row_pointers(weights, ids, columns)
        grad = total.to(dtype) * grad_factor
        if IS_SUMMED:
            squares = tl.load(sums.start + ids * sums.row_stride, exists, 0)[:, None]
        elif ROWWISE:
            squares = _add_mean_squares(sums, ids, exists, tl.sum(grad * grad, 1), work.width)[:, None]
        else:
            squares = tl.load(row_pointers(sums, ids, columns), mask, 0) + grad * grad
            tl.store(row_pointers(sums, ids, columns), squares, mask)
        size = tl.broadcast_to(math.sqrt(squares + initial) + eps, grad.shape)
        weight = tl.load(weight_ptrs, mask, 0).to(dtype) * shrink
        weight -= rate * math.divide(grad, size)
        store_weight(work, weight_ptrs, weight, ids, exists, ROUNDING)


def adagrad_rows(is_rowwise: bool, updates: Updates) -> None:
    """Sums by row have one column."""
    touched = updates.touched()
    is_summed = is_rowwise and touched.has_wide_rows
    kernels = (mean_squares_kernel, adagrad_rows_kernel) if is_summed else (adagrad_rows_kernel,)
    touched.visit(kernels, updates.groups("SUMS"), ROWWISE=is_rowwise, IS_SUMMED=is_summed)


class FtrlStep(NamedTuple):
    """`threshold` is `rate` times l1, and `damping` is beta plus `rate` times l2."""

    grad_factor: float
    rate: float
    threshold: float
    damping: float
    initial: float


@triton.jit
def ftrl_rows_kernel(
    job, G: tl.constexpr, TILE: tl.constexpr, WEIGHTS: tl.constexpr, SUMS: tl.constexpr, LINEARS: tl.constexpr,
    ROUNDING: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The linear term is kept multiplied by the rate, so that a rate of zero divides nothing."""
    work = find_work(job, G, TILE)
    weights, sums, linears = matrix_of(work, WEIGHTS), matrix_of(work, SUMS), matrix_of(work, LINEARS)
    dtype: tl.constexpr = sums.start.dtype.element_ty
    grad_factor, rate = number_of(work, STEP.grad_factor, dtype), number_of(work, STEP.rate, dtype)
    floor, limit = number_of(work, STEP.initial, dtype), number_of(work, STEP.threshold, dtype)
    damping, columns = number_of(work, STEP.damping, dtype), work.columns
    for first in range(work.start, work.stop, TILE.rows):
        ids, exists, total = sum_rows(work, first, columns, TILE)
        mask, weight_ptrs = exists[:, None] & (columns < work.width)[None, :], row_pointers(weights, ids, columns)
        sum_ptrs, linear_ptrs = row_pointers(sums, ids, columns), row_pointers(linears, ids, columns)
        grad, before = total.to(dtype) * grad_factor, tl.load(sum_ptrs, mask, 0)
        after = before + grad * grad
        root = math.sqrt(after + floor)
        # The difference of the two roots, which subtracting them would lose.
        growth = math.divide(grad * grad, tl.where(root == 0, 1, root + math.sqrt(before + floor)))
        weight = tl.load(weight_ptrs, mask, 0).to(dtype)
        linear = tl.load(linear_ptrs, mask, 0) + (rate * grad - growth * weight)
        tl.store(sum_ptrs, after, mask)
        tl.store(linear_ptrs, linear, mask)
        is_zero = tl.abs(linear) <= limit
        weight = math.divide(tl.where(linear < 0, -limit, limit) - linear, tl.where(is_zero, 1, root + damping))
        store_weight(work, weight_ptrs, tl.where(is_zero, 0, weight), ids, exists, ROUNDING)


def ftrl_rows(updates: Updates) -> None:
    updates.touched().visit((ftrl_rows_kernel,), updates.groups("SUMS", "LINEARS"))
