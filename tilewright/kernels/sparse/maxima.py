"""For each row of a CSR matrix and each feature, the largest of its entries' values times their columns' features."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared.gather import RowLayout, load_ids, load_rows, program_share, shares_grid, store_rows
from tilewright.kernels.shared.math import widen
from tilewright.kernels.shared.merge_path import Rows, row_bounds
from tilewright.kernels.shared.sums import sum_into
from tilewright.kernels.sparse.matmul import product_tile
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

_COUNTS = ["row_count", "column_count", "nnz"]
# Within a row, which has fewer entries than this, an entry is known by its column.
NO_COLUMN = tl.constexpr(2**31 - 1)


@triton.jit
def _step(entry, stop, LANES: tl.constexpr):
    entries = entry + tl.arange(0, LANES).to(tl.int64)
    return entries, entries < stop if LANES > 1 else tl.full([1], True, tl.int1)


@triton.jit
def _better(value, column, other, other_column):
    """NaN beats any number, and of equal ones the first stands."""
    is_tie = (other == value) | ((other != other) & (value != value))
    wins = (other > value) | ((other != other) & (value == value)) | (is_tie & (other_column < column))
    return tl.where(wins, other, value), tl.where(wins, other_column, column)


@triton.jit(do_not_specialize=_COUNTS)
def row_maxima_kernel(
    crow_ptr, col_ptr, values_ptr, x_ptr, out_ptr, winners_ptr, row_count, column_count, nnz, width,
    ROWS: tl.constexpr, LANES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    first, feature = program_share(width, ROWS, COLUMNS)
    features, layout = feature + tl.arange(0, COLUMNS), RowLayout(width, width, 1)
    for row in range(first, tl.minimum(first + ROWS, row_count)):
        start, stop = row_bounds(Rows(crow_ptr, row_count + 1, row_count, nnz), row)
        best = widen(tl.full([LANES, COLUMNS], float("-inf"), x_ptr.dtype.element_ty))
        winners = tl.full([LANES, COLUMNS], NO_COLUMN, tl.int32)
        for entry in range(start, stop, LANES):
            entries, present = _step(entry, stop, LANES)
            columns, found = load_ids(col_ptr, entries, present, column_count)
            x = widen(load_rows(x_ptr, layout, columns, found, features))
            if values_ptr is not None:
                x *= tl.load(values_ptr + entries, present, 0).to(x.dtype)[:, None]
            wins = (x > best) | ((x != x) & (best == best)) | (winners == NO_COLUMN)
            if LANES > 1:
                wins &= found[:, None]
            best, winners = tl.where(wins, x, best), tl.where(wins, columns.to(tl.int32)[:, None], winners)
        if LANES > 1:
            best, winners = tl.reduce((best, winners), 0, _better, keep_dims=True)
        rows, exists = row + tl.arange(0, 1), tl.full([1], True, tl.int1)
        store_rows(out_ptr, layout, rows, exists, features, tl.where(winners == NO_COLUMN, 0, best))
        store_rows(winners_ptr, layout, rows, exists, features, winners)


@triton.jit(do_not_specialize=_COUNTS)
def row_maxima_backward_kernel(
    crow_ptr, rows_ptr, order_ptr, values_ptr, x_ptr, grad_ptr, winners_ptr, dx_ptr, dvalues_ptr,
    row_count, column_count, nnz, width, ROWS: tl.constexpr, LANES: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """The indices are the transpose's. `dvalues_ptr` has a row for each tile of features."""
    first, feature = program_share(width, ROWS, COLUMNS)
    features, layout = feature + tl.arange(0, COLUMNS), RowLayout(width, width, 1)
    for column in range(first, tl.minimum(first + ROWS, column_count)):
        start, stop = row_bounds(Rows(crow_ptr, column_count + 1, column_count, nnz), column)
        own, exists = column + tl.arange(0, 1), tl.full([1], True, tl.int1)
        total = widen(tl.zeros([LANES, COLUMNS], grad_ptr.dtype.element_ty))
        for entry in range(start, stop, LANES):
            entries, present = _step(entry, stop, LANES)
            rows, found = load_ids(rows_ptr, entries, present, row_count)
            won = load_rows(winners_ptr, layout, rows, found, features) == tl.cast(column, tl.int32)
            terms = widen(load_rows(grad_ptr, layout, rows, found, features))
            if values_ptr is not None:
                places, found = load_ids(order_ptr, entries, present, nnz)
                if dvalues_ptr is not None:
                    x = widen(load_rows(x_ptr, layout, own, exists, features))
                    tl.store(
                        dvalues_ptr + feature // COLUMNS * nnz + places, tl.sum(tl.where(won, terms * x, 0), 1), found
                    )
                terms *= tl.load(values_ptr + places, found, 0).to(terms.dtype)[:, None]
            total += tl.where(won, terms, 0)
        store_rows(dx_ptr, layout, own, exists, features, tl.sum(total, 0, keep_dims=True))


def _tile(plan: Plan, width: int) -> dict[str, int]:
    tile = product_tile(plan.target, max(width, 2))
    return dict(ROWS=32 if plan.target.is_cpu else 1, LANES=tile.ids, COLUMNS=tile.columns, num_warps=tile.warps)


def _check(col: Spec, values: Spec | None, x: Spec) -> None:
    if (values is not None and values.shape != col.shape) or len(x) > NO_COLUMN.value:
        raise RuntimeError(f"aggregate: a maximum needs a value for each entry, and at most {NO_COLUMN.value} columns")


@planned
def row_maxima(plan: Plan, crow: Spec, col: Spec, values: Spec | None, x: Spec) -> Iterator[tuple[Spec, Spec]]:
    """The maxima, and the column that gave each."""
    shape = rows, width = crow.shape[0] - 1, x.shape[1]
    yield (out := plan.empty(shape, x.dtype)), (winners := plan.empty(shape, torch.int32))
    _check(col, values, x)
    tile = _tile(plan, width)
    plan.launch(
        row_maxima_kernel, shares_grid(rows, tile["ROWS"], width, tile["COLUMNS"]),
        crow_ptr=crow, col_ptr=col, values_ptr=None if values is None else plan.contiguous(values),
        x_ptr=plan.contiguous(x), out_ptr=out, winners_ptr=winners,
        row_count=rows, column_count=len(x), nnz=len(col), width=width, **tile, debug=True, sanitize_overflow=False,
    )  # fmt: skip


@planned
def row_maxima_backward(
    plan: Plan, grad: Spec, winners: Spec, crow: Spec, rows: Spec, order: Spec, values: Spec | None, x: Spec,
    for_values: bool,
) -> Iterator[tuple[Spec | None, Spec]]:  # fmt: skip
    dvalues = plan.empty(values.shape, values.dtype) if for_values and values is not None else None
    yield dvalues, (dx := plan.empty(x.shape, x.dtype))
    _check(rows, values, x)
    (count, width), tile = x.shape, _tile(plan, x.shape[1])
    tiles = max(cdiv(width, tile["COLUMNS"]), 1)
    parts = dvalues if dvalues is None or tiles == 1 else plan.empty((tiles, len(rows)), accumulator_dtype(x.dtype))
    plan.launch(
        row_maxima_backward_kernel, shares_grid(count, tile["ROWS"], width, tile["COLUMNS"]),
        crow_ptr=crow[: count + 1], rows_ptr=rows, order_ptr=order, x_ptr=plan.contiguous(x), dx_ptr=dx,
        values_ptr=None if values is None else plan.contiguous(values), dvalues_ptr=parts,
        grad_ptr=plan.contiguous(grad.expand(winners.shape)), winners_ptr=plan.contiguous(winners),
        row_count=len(winners), column_count=count, nnz=len(rows), width=width,
        **tile, debug=True, sanitize_overflow=False,
    )  # fmt: skip
    if dvalues is not None and parts is not None and parts is not dvalues:
        sum_into(plan, dvalues, parts)
