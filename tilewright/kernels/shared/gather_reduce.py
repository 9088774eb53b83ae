"""Reduce the rows of a table that each bag of ids names: `embedding_bag`, and a CSR matrix times a dense one.

A bag is a row of the CSR matrix, its ids are the columns, and its weights are the values. merge_path.py explains how
bags are shared among programs. There may be a stack of tables, each of which serves `height` bags.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared.gather import RowLayout, load_ids, load_rows, shares_grid
from tilewright.kernels.shared.math import assume_multiples_of_8, divide, widen
from tilewright.kernels.shared.merge_path import Rows, find_piece, row_bounds, rows_before, split_row
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv, multiples_of_8
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec
from tilewright.runtime.targets import Target

_COUNTS = ["table_rows", "height", "offset_count", "bag_count", "nnz", "padding", "shares"]
_STEPS_IN_A_RUN = tl.constexpr(64)
_NOWHERE = tl.constexpr(2**31 - 1)


class BagTile(NamedTuple):
    """A program takes `share` bags and ids, `ids` at a time."""

    ids: int
    columns: int
    share: int
    warps: int = 1


class Entries(NamedTuple):
    """With an order, id `i` has the weight `weights[order[i]]`."""

    ids: Any
    weights: Any
    order: Any = None


class Reduction(NamedTuple):
    """Of some ids: the sum or the maxima of their rows, and how many are not padding.

    A maximum also has the position that gave each column, and the position of the first id that is not padding.
    The tensors that hold many reductions go by the same names.
    """

    value: Any
    size: Any = None
    argmax: Any = None
    first: Any = None


class Addend(NamedTuple):
    ptr: Spec
    matrix_stride: int
    row_stride: int
    column_stride: int


class StackLayout(NamedTuple):
    width: int
    matrix_stride: int
    row_stride: int
    column_stride: int


class Table(NamedTuple):
    ptr: tl.tensor
    rows: tl.tensor
    width: tl.tensor
    row_stride: tl.tensor
    column_stride: tl.tensor


@triton.jit
def matrix_of(row, height):
    matrix = tl.cast(0, tl.int64)
    # A CPU is slow to divide, and most products have one matrix.
    if row >= height:
        matrix = row // height
    return matrix


@triton.jit
def table_in_stack(table_ptr, table_rows, layout, matrix, MULTIPLES_OF_8: tl.constexpr):
    if MULTIPLES_OF_8 is not None:
        layout = assume_multiples_of_8(layout, MULTIPLES_OF_8, 0)
    width, matrix_stride, row_stride, column_stride = layout
    return Table(table_ptr + matrix * matrix_stride, table_rows, width, row_stride, column_stride)


@triton.jit
def _empty(FLOAT: tl.constexpr, MODE: tl.constexpr, TILE: tl.constexpr):
    """A reduction in each lane. Every lane takes its own ids, in the order of their positions."""
    LANES: tl.constexpr = TILE.ids
    COLUMNS: tl.constexpr = TILE.columns
    value = tl.full([LANES, COLUMNS], float("-inf") if MODE == "max" else 0, FLOAT)
    if LANES * COLUMNS == 1:
        # One running sum rounds more than the many lanes of a dense product with a vector. Widening it costs nothing.
        value = value.to(tl.float64)
    nowhere = tl.full([LANES], _NOWHERE, tl.int32)
    return Reduction(value, tl.zeros([LANES], tl.int64), tl.full([LANES, COLUMNS], _NOWHERE, tl.int32), nowhere)


@triton.jit
def _combine(earlier, later, MODE: tl.constexpr):
    """A maximum ignores NaN, and of equal ones the first stands."""
    value, size, argmax, first = earlier
    if MODE == "max":
        is_greater = (later.size > 0)[:, None] & (later.value > value)
        value, argmax = tl.where(is_greater, later.value, value), tl.where(is_greater, later.argmax, argmax)
        first = tl.minimum(first, later.first)
    else:
        value += later.value
    return Reduction(value, size + later.size, argmax, first)


@triton.jit
def _merge_lanes(lanes, FLOAT: tl.constexpr, MODE: tl.constexpr):
    value, size, argmax, first = lanes
    if value.shape[0] > 1:
        if MODE == "max":
            value = tl.max(value, 0, keep_dims=True)
            argmax = tl.where(lanes.value == value, argmax, _NOWHERE)
        else:
            value = tl.sum(value, 0, keep_dims=True)
        size, first = tl.sum(size, 0, keep_dims=True), tl.min(first, 0, keep_dims=True)
        argmax = tl.min(argmax, 0, keep_dims=True)
    return Reduction(value.to(FLOAT), size, argmax, first)


@triton.jit
def _add_ids(
    lanes, table, entries, nnz, padding, column, start, stop,
    MODE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    LANES: tl.constexpr = TILE.ids
    columns = column + tl.arange(0, lanes.value.shape[1])
    for position in range(start, stop, LANES):
        positions = position + tl.arange(0, LANES).to(tl.int64)
        present = positions < stop if LANES > 1 else tl.full([1], True, tl.int1)
        rows, found = load_ids(entries.ids, positions, present, table.rows)
        if padding is not None:
            found &= rows != padding
            present = found
        x = widen(load_rows(table.ptr, table, rows, found, columns))
        if entries.order is not None:
            positions, present = load_ids(entries.order, positions, present, nnz)
        if entries.weights is not None:
            x *= widen(tl.load(entries.weights + positions, present, 0))[:, None]
        narrow = positions.to(tl.int32)
        later = Reduction(x, found.to(tl.int64), narrow[:, None], tl.where(found, narrow, _NOWHERE))
        lanes = _combine(lanes, later, MODE)
    return lanes


@triton.jit
def _add_runs(total, table, entries, nnz, padding, column, start, stop, TILE: tl.constexpr):
    """Rounding grows with the length of a running sum, so each run of ids is summed from zero."""
    for first in range(start, stop, _STEPS_IN_A_RUN * TILE.ids):
        run, last = _empty(total.value.dtype, "sum", TILE), tl.minimum(first + _STEPS_IN_A_RUN * TILE.ids, stop)
        run = _add_ids(run, table, entries, nnz, padding, column, first, last, "sum", TILE)
        total = _combine(total, run, "sum")
    return total


@triton.jit
def _reduce_ids(
    empty, table, entries, nnz, padding, column, start, stop,
    MODE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """At most a share of them."""
    if MODE == "max" or TILE.share <= _STEPS_IN_A_RUN * TILE.ids:
        total = _add_ids(empty, table, entries, nnz, padding, column, start, stop, MODE, TILE)
    else:
        total = _add_runs(empty, table, entries, nnz, padding, column, start, stop, TILE)
    return total


@triton.jit
def _add_pieces(lanes, table, pieces, columns, start, stop, MODE: tl.constexpr):
    LANES: tl.constexpr = lanes.value.shape[0]
    packed = RowLayout(table.width, table.width, 1)
    for piece in range(start, stop, LANES):
        shares = piece + tl.arange(0, LANES).to(tl.int64)
        present = shares < stop
        value, size, argmax, first = load_rows(pieces.value, packed, shares, present, columns), 0, 0, 0
        if pieces.size is not None:
            size = tl.load(pieces.size + shares, present, 0)
        if MODE == "max":
            argmax = load_rows(pieces.argmax, packed, shares, present, columns)
            first = tl.load(pieces.first + shares, present, _NOWHERE)
        lanes = _combine(lanes, Reduction(value, size, argmax, first), MODE)
    return lanes


@triton.jit
def _store(results, row, width, column, reduction):
    """Into each of `results` that is not None."""
    columns, rows = column + tl.arange(0, reduction.value.shape[1])[None, :], row + tl.arange(0, 1)
    tl.store(results.value + row * width + columns, reduction.value, columns < width)
    is_first = column + tl.arange(0, 1) == 0
    if results.size is not None:
        tl.store(results.size + rows, reduction.size, is_first)
    if results.argmax is not None:
        tl.store(results.argmax + row * width + columns, reduction.argmax, columns < width)
    if results.first is not None:
        tl.store(results.first + rows, reduction.first, is_first)


@triton.jit
def _program_after(first_program):
    """A kernel that serves many tables calls those below with a part of its own grid."""
    program = tl.program_id(0)
    if first_program is not None:
        program = program - first_program
    return program


@triton.jit(do_not_specialize=_COUNTS)
def reduce_pieces_kernel(
    table_ptr, table_rows, layout, height, offsets_ptr, offset_count, bag_count, entries, nnz, padding,
    first_bags_ptr, pieces, shares,
    MODE: tl.constexpr, TILE: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, first_program=None,
):  # fmt: skip
    """Find the first bag that each share owns, and reduce the shares that are pieces. One more share ends the bags."""
    FLOAT: tl.constexpr = pieces.value.dtype.element_ty
    bags, program = Rows(offsets_ptr, offset_count, bag_count, nnz), _program_after(first_program)
    share, column = (program % (shares + 1)).to(tl.int64), (program // (shares + 1)).to(tl.int64) * TILE.columns
    first_bag = rows_before(bags, share * TILE.share)
    tl.store(first_bags_ptr + share, first_bag, column == 0)
    is_piece, bag, start = find_piece(bags, first_bag, share, TILE.share)
    if is_piece:
        table = table_in_stack(table_ptr, table_rows, layout, matrix_of(bag, height), MULTIPLES_OF_8)
        piece, stop = _empty(FLOAT, MODE, TILE), start + TILE.share
        piece = _reduce_ids(piece, table, entries, nnz, padding, column, start, stop, MODE, TILE)
        _store(pieces, share, table.width, column, _merge_lanes(piece, FLOAT, MODE))


@triton.jit(do_not_specialize=_COUNTS)
def reduce_bags_kernel(
    table_ptr, table_rows, layout, height, offsets_ptr, offset_count, bag_count, entries, nnz, padding,
    first_bags_ptr, pieces, shares, results, addend, alpha: tl.float64, beta: tl.float64, CHECKS_OFFSETS: tl.constexpr,
    MODE: tl.constexpr, TILE: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, first_program=None,
):  # fmt: skip
    COLUMNS: tl.constexpr = TILE.columns
    RUN: tl.constexpr = _STEPS_IN_A_RUN * TILE.ids
    FLOAT: tl.constexpr = pieces.value.dtype.element_ty
    bags, program = Rows(offsets_ptr, offset_count, bag_count, nnz), _program_after(first_program)
    share, column = (program % shares).to(tl.int64), (program // shares).to(tl.int64) * COLUMNS
    columns = column + tl.arange(0, COLUMNS)
    for bag in range(tl.load(first_bags_ptr + share), tl.load(first_bags_ptr + share + 1)):
        matrix = matrix_of(bag, height)
        table = table_in_stack(table_ptr, table_rows, layout, matrix, MULTIPLES_OF_8)
        start, stop = row_bounds(bags, bag, CHECKS_OFFSETS)
        first_piece, last_piece, head_stop, tail_start = split_row(bag, start, stop, TILE.share)
        zero = _empty(FLOAT, MODE, TILE)
        if MODE == "max":
            total = _add_ids(zero, table, entries, nnz, padding, column, start, head_stop, MODE, TILE)
            total = _add_pieces(total, table, pieces, columns, first_piece, last_piece, MODE)
            total = _add_ids(total, table, entries, nnz, padding, column, tail_start, stop, MODE, TILE)
        else:
            # Most bags are one run.
            run_stop = tl.minimum(start + RUN, head_stop)
            total = _add_ids(zero, table, entries, nnz, padding, column, start, run_stop, MODE, TILE)
            if RUN < 2 * TILE.share:
                total = _add_runs(total, table, entries, nnz, padding, column, run_stop, head_stop, TILE)
            for piece in range(first_piece, last_piece, RUN):
                run = _add_pieces(zero, table, pieces, columns, piece, tl.minimum(piece + RUN, last_piece), MODE)
                total = _combine(total, run, MODE)
            if tail_start < stop:
                tail = _reduce_ids(zero, table, entries, nnz, padding, column, tail_start, stop, MODE, TILE)
                total = _combine(total, tail, MODE)
        value, size, argmax, first = _merge_lanes(total, FLOAT, MODE)
        if MODE == "max":
            # As in torch, the first row stands until a greater one comes, even if it is NaN. An empty bag reads zeros.
            ids, found = load_ids(entries.ids, first, (start <= first) & (first < stop), table.rows)
            x = widen(load_rows(table.ptr, table, ids, found, columns))
            value, argmax = tl.where(value > x, value, x), tl.where(value > x, argmax, first[:, None])
        elif MODE == "mean":
            value = divide(value, tl.broadcast_to(tl.maximum(size, 1).to(value.dtype)[:, None], value.shape))
        else:
            value *= tl.full([], alpha, value.dtype)
        if addend is not None:
            row_ptr = addend.ptr + matrix * addend.matrix_stride + (bag - matrix * height) * addend.row_stride
            x = tl.load(row_ptr + columns * addend.column_stride, columns < table.width, 0)
            value += tl.full([], beta, value.dtype) * widen(x)[None, :]
        _store(results, bag, table.width, column, Reduction(value, size, argmax, first))


def stack_layout(tables: Spec) -> StackLayout:
    """A stride that is never used is made the usual one, which saves a compilation."""
    (matrices, _, width), (matrix_stride, row_stride, column_stride) = tables.shape, tables.stride()
    return StackLayout(width, matrix_stride if matrices > 1 else 0, row_stride, column_stride if width > 1 else 1)


def stack_options(target: Target, tables: Spec, tile: BagTile) -> dict[str, Any]:
    """The keywords of a kernel that calls `table_in_stack`."""
    layout = stack_layout(tables)
    return {
        "table_ptr": tables,
        "table_rows": tables.shape[1],
        "layout": layout,
        "TILE": tile,
        "MULTIPLES_OF_8": multiples_of_8(target, *layout),
        "num_warps": tile.warps,
        "debug": True,
        "sanitize_overflow": False,
    }


def reduce_bags(
    plan: Plan,
    tables: Spec,
    offsets: Spec,
    entries: Entries,
    results: Reduction,
    tile: BagTile,
    *,
    mode: str = "sum",
    padding: int | None = None,
    checks_offsets: bool = False,
    addend: Spec | None = None,
    alpha: Scalar | float = 1.0,
    beta: Scalar | float = 0.0,
) -> None:
    """A sum gives `alpha * sum + beta * addend`. `tables` and `addend` are 3-D, and the others are contiguous.

    `results.value` is (..., width), with a row for each bag. Only a sum can do without `results.size`.
    """
    bag_count, nnz, width = math.prod(results.value.shape[:-1]), entries.ids.numel(), tables.shape[2]
    if not bag_count:
        return
    shares = cdiv(bag_count + nnz, tile.share)
    pieces = Reduction(
        value=plan.empty((shares, width), accumulator_dtype(tables.dtype)),
        size=None if results.size is None else plan.empty((shares,), torch.int64),
        argmax=plan.empty((shares, width), torch.int32) if mode == "max" else None,
        first=plan.empty((shares,), torch.int32) if mode == "max" else None,
    )
    common = stack_options(plan.target, tables, tile) | {
        "height": bag_count // len(tables),
        "offsets_ptr": offsets,
        "offset_count": len(offsets),
        "bag_count": bag_count,
        "entries": entries,
        "nnz": nnz,
        "padding": padding,
        "first_bags_ptr": plan.empty((shares + 1,), torch.int64),
        "pieces": pieces,
        "shares": shares,
    }
    grid = shares_grid(shares + 1, 1, width, tile.columns)
    plan.launch(reduce_pieces_kernel, grid, MODE="max" if mode == "max" else "sum", **common)
    plan.launch(
        reduce_bags_kernel,
        shares_grid(shares, 1, width, tile.columns),
        results=results,
        addend=None if addend is None else Addend(addend, *addend.stride()),
        alpha=alpha,
        beta=beta,
        CHECKS_OFFSETS=checks_offsets,
        MODE=mode,
        **common,
    )
