"""SGD, Adagrad and FTRL on the touched rows of a table. Each sums an id's gradients, and updates its row in one pass.

A stored sum of squares lacks the `initial` value, if one is given: a hash table's state starts at zero for a new key.
"""

from typing import Annotated, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.segments import segment_range, split_program, sum_segments
from tilewright.kernels.tables.rows import Table, row_pointers, store_weight, touched_rows
from tilewright.kernels.tiling.sizes import cdiv
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec, Varying


class SgdStep(NamedTuple):
    salt: int
    rate: float


@triton.jit
def sgd_rows_kernel(
    weights, row_keys_ptr, segments, addends, width, salt: tl.int64, rate: tl.float64,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    share, columns = split_program(width, BLOCK_COLUMNS)
    start, stop = segment_range(segments, share, STEPS * BLOCK_ROWS)
    for first in range(start, stop, BLOCK_ROWS):
        ids, lengths, total = sum_segments(segments, addends, width, first, stop, columns, BLOCK_ROWS)
        mask, weight_ptrs = (lengths > 0)[:, None] & (columns < width)[None, :], row_pointers(weights, ids, columns)
        weight = math.widen(tl.load(weight_ptrs, mask, 0))
        weight -= tl.full((), rate, weight.dtype) * total.to(weight.dtype)
        store_weight(weight_ptrs, weight, mask, ids, lengths, columns, row_keys_ptr, salt)


@planned
def sgd_rows(
    plan: Plan,
    tables: list[Spec],
    ids: Varying,
    grads: Varying,
    row_keys: Spec | None,
    step: Annotated[SgdStep, Scalar],
) -> None:
    programs, arguments = touched_rows(plan, tables[0], ids, grads, row_keys)
    plan.launch(sgd_rows_kernel, (programs,), **arguments, **step._asdict())


class AdagradStep(NamedTuple):
    salt: int
    grad_factor: float
    shrink: float
    rate: float
    eps: float
    initial: float


@triton.jit
def _add_mean_squares(sums, ids, lengths, squares, width):
    ptrs = sums.start + ids * sums.row_stride
    total = tl.load(ptrs, lengths > 0, 0) + math.divide(squares, tl.zeros_like(squares) + width)
    tl.store(ptrs, total, lengths > 0)
    return total


@triton.jit
def mean_squares_kernel(
    sums, segments, addends, width, grad_factor: tl.float64,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """For rows that are wider than a tile."""
    dtype: tl.constexpr = sums.start.dtype.element_ty
    start, stop = segment_range(segments, tl.program_id(0).to(tl.int64), STEPS * BLOCK_ROWS)
    offs = tl.arange(0, BLOCK_COLUMNS).to(tl.int64)
    for first in range(start, stop, BLOCK_ROWS):
        ids, lengths = tl.zeros((BLOCK_ROWS,), tl.int64), tl.zeros((BLOCK_ROWS,), tl.int64)
        squares = tl.zeros((BLOCK_ROWS,), dtype)
        for column in range(0, width, BLOCK_COLUMNS):
            ids, lengths, total = sum_segments(segments, addends, width, first, stop, column + offs, BLOCK_ROWS)
            grad = total.to(dtype) * tl.full((), grad_factor, dtype)
            squares += tl.sum(grad * grad, 1)
        _add_mean_squares(sums, ids, lengths, squares, width)


@triton.jit
def adagrad_rows_kernel(
    weights, sums, row_keys_ptr, segments, addends, width, salt: tl.int64, grad_factor: tl.float64, shrink: tl.float64,
    rate: tl.float64, eps: tl.float64, initial: tl.float64, ROWWISE: tl.constexpr, IS_SUMMED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """With IS_SUMMED, the rows' sums already hold this step's squares."""
    dtype: tl.constexpr = sums.start.dtype.element_ty
    share, columns = split_program(width, BLOCK_COLUMNS)
    start, stop = segment_range(segments, share, STEPS * BLOCK_ROWS)
    for first in range(start, stop, BLOCK_ROWS):
        ids, lengths, total = sum_segments(segments, addends, width, first, stop, columns, BLOCK_ROWS)
        mask, weight_ptrs = (lengths > 0)[:, None] & (columns < width)[None, :], row_pointers(weights, ids, columns)
        grad = total.to(dtype) * tl.full((), grad_factor, dtype)
        if IS_SUMMED:
            squares = tl.load(sums.start + ids * sums.row_stride, lengths > 0, 0)[:, None]
        elif ROWWISE:
            squares = _add_mean_squares(sums, ids, lengths, tl.sum(grad * grad, 1), width)[:, None]
        else:
            squares = tl.load(row_pointers(sums, ids, columns), mask, 0) + grad * grad
            tl.store(row_pointers(sums, ids, columns), squares, mask)
        size = math.sqrt(squares + tl.full((), initial, dtype)) + tl.full((), eps, dtype)
        weight = tl.load(weight_ptrs, mask, 0).to(dtype) * tl.full((), shrink, dtype)
        weight -= tl.full((), rate, dtype) * math.divide(grad, tl.broadcast_to(size, grad.shape))
        store_weight(weight_ptrs, weight, mask, ids, lengths, columns, row_keys_ptr, salt)


@planned
def adagrad_rows(
    plan: Plan, tables: list[Spec], ids: Varying, grads: Varying, row_keys: Spec | None,
    step: Annotated[AdagradStep, Scalar],
) -> None:  # fmt: skip
    """`tables` are the weight and its sums, which have one column if they are by row."""
    weight, sums = tables
    programs, arguments = touched_rows(plan, weight, ids, grads, row_keys)
    is_rowwise, blocks = sums.shape != weight.shape, cdiv(weight.shape[1], arguments["BLOCK_COLUMNS"])
    if is_summed := is_rowwise and blocks > 1:
        shared = {name: value for name, value in arguments.items() if name not in ("weights", "row_keys_ptr")}
        plan.launch(
            mean_squares_kernel, (programs // blocks,), **shared, sums=Table.of(sums), grad_factor=step.grad_factor
        )
    plan.launch(
        adagrad_rows_kernel, (programs,), **arguments, **step._asdict(), sums=Table.of(sums), ROWWISE=is_rowwise,
        IS_SUMMED=is_summed,
    )  # fmt: skip


class FtrlStep(NamedTuple):
    """`threshold` is `rate` times l1, and `damping` is beta plus `rate` times l2."""

    salt: int
    grad_factor: float
    rate: float
    threshold: float
    damping: float
    initial: float


@triton.jit
def ftrl_rows_kernel(
    weights, sums, linears, row_keys_ptr, segments, addends, width, salt: tl.int64, grad_factor: tl.float64,
    rate: tl.float64, threshold: tl.float64, damping: tl.float64, initial: tl.float64,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """The linear term is kept multiplied by the rate, so that a rate of zero divides nothing."""
    dtype: tl.constexpr = sums.start.dtype.element_ty
    share, columns = split_program(width, BLOCK_COLUMNS)
    start, stop = segment_range(segments, share, STEPS * BLOCK_ROWS)
    floor, limit = tl.full((), initial, dtype), tl.full((), threshold, dtype)
    for first in range(start, stop, BLOCK_ROWS):
        ids, lengths, total = sum_segments(segments, addends, width, first, stop, columns, BLOCK_ROWS)
        mask, weight_ptrs = (lengths > 0)[:, None] & (columns < width)[None, :], row_pointers(weights, ids, columns)
        sum_ptrs, linear_ptrs = row_pointers(sums, ids, columns), row_pointers(linears, ids, columns)
        grad, before = total.to(dtype) * tl.full((), grad_factor, dtype), tl.load(sum_ptrs, mask, 0)
        after = before + grad * grad
        root = math.sqrt(after + floor)
        # The difference of the two roots, which subtracting them would lose.
        growth = math.divide(grad * grad, tl.where(root == 0, 1, root + math.sqrt(before + floor)))
        weight = tl.load(weight_ptrs, mask, 0).to(dtype)
        linear = tl.load(linear_ptrs, mask, 0) + (tl.full((), rate, dtype) * grad - growth * weight)
        tl.store(sum_ptrs, after, mask)
        tl.store(linear_ptrs, linear, mask)
        is_zero, divisor = tl.abs(linear) <= limit, root + tl.full((), damping, dtype)
        weight = math.divide(tl.where(linear < 0, -limit, limit) - linear, tl.where(is_zero, 1, divisor))
        store_weight(weight_ptrs, tl.where(is_zero, 0, weight), mask, ids, lengths, columns, row_keys_ptr, salt)


@planned
def ftrl_rows(
    plan: Plan,
    tables: list[Spec],
    ids: Varying,
    grads: Varying,
    row_keys: Spec | None,
    step: Annotated[FtrlStep, Scalar],
) -> None:
    weight, sums, linears = tables
    programs, arguments = touched_rows(plan, weight, ids, grads, row_keys)
    plan.launch(
        ftrl_rows_kernel, (programs,), **arguments, **step._asdict(), sums=Table.of(sums), linears=Table.of(linears)
    )
