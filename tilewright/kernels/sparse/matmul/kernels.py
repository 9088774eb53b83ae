"""A sparse matrix times a dense one, and the entries of a dense product that a sparse matrix names.

A batch's sparse matrices are stacked by rows, `height` to each. `layout` is a dense operand's width, and the strides
of its rows and of its matrices. Its columns are adjacent. TILE holds the entries and the columns that are taken at a
time, how many entries ahead to prefetch, and how many columns of that entry's row.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared.gather import row_layout
from tilewright.kernels.shared.math import widen
from tilewright.kernels.sparse.matmul.formulas import find_piece, row_bounds, rows_before, split_row

_COUNTS = ["row_count", "nnz", "height", "depth", "shares"]
_STEPS_IN_A_RUN = tl.constexpr(64)


@triton.jit
def _matrix_of(row, height):
    matrix = tl.cast(0, tl.int64)
    # A CPU is slow to divide, and most products have one matrix.
    if row >= height:
        matrix = row // height
    return matrix


@triton.jit
def _load_indices(index_ptr, entries, present, limit):
    """The indices, and which of them are in range."""
    indices = tl.load(index_ptr + entries, present, 0).to(tl.int64)
    found = present & (indices.to(tl.uint64) < tl.cast(limit, tl.uint64))
    tl.device_assert(found == present, "an index is outside its sparse matrix")
    return indices, found


@triton.jit
def _prefetch(col_ptr, entry, nnz, row_ptr, stride, depth, AHEAD: tl.constexpr, COLUMNS: tl.constexpr):
    """On a CPU, a volatile load that nothing reads is a prefetch. The dense rows are at least COLUMNS wide."""
    if AHEAD > 0:
        col = tl.load(col_ptr + tl.minimum(entry + AHEAD, nnz - 1)).to(tl.int64)
        tl.load(row_ptr + tl.maximum(tl.minimum(col, depth - 1), 0) * stride + tl.arange(0, COLUMNS), volatile=True)


@triton.jit
def _sum_run(sparse, dense_ptr, layout, column, start, stop, TILE: tl.constexpr):
    ENTRIES: tl.constexpr = TILE[0]
    COLUMNS: tl.constexpr = TILE[1]
    columns = column + tl.arange(0, COLUMNS)
    zeros = widen(tl.zeros([ENTRIES, COLUMNS], dense_ptr.dtype.element_ty))
    # One running sum rounds more than the many lanes of a dense product with a vector. Widening it costs nothing.
    total = zeros.to(tl.float64) if ENTRIES * COLUMNS == 1 else zeros
    for entry in range(start, stop, ENTRIES):
        ahead_ptr = dense_ptr + tl.minimum(column, layout[0] - TILE[3])
        _prefetch(sparse[0], entry, sparse[3], ahead_ptr, layout[1], sparse[4], TILE[2], TILE[3])
        entries = entry + tl.arange(0, ENTRIES).to(tl.int64)
        present = entries < stop if ENTRIES > 1 else tl.full([1], True, tl.int1)
        cols, found = _load_indices(sparse[0], entries, present, sparse[4])
        if sparse[2] is not None:
            entries, present = _load_indices(sparse[2], entries, present, sparse[3])
        values = widen(tl.load(sparse[1] + entries, present, 0))
        pointers = dense_ptr + cols[:, None] * layout[1] + columns[None, :]
        total += widen(tl.load(pointers, found[:, None] & (columns < layout[0])[None, :], 0)) * values[:, None]
    if ENTRIES > 1:
        total = tl.sum(total, 0, keep_dims=True)
    return total.to(zeros.dtype)


@triton.jit
def _sum_entries(sparse, dense_ptr, layout, column, start, stop, TILE: tl.constexpr):
    """The sum of the dense rows that these entries name, each times its value, as one row.

    Rounding grows with the length of a running sum, so each run of entries is summed from zero.
    """
    RUN: tl.constexpr = _STEPS_IN_A_RUN * TILE[0]
    COLUMNS: tl.constexpr = TILE[1]
    total = widen(tl.zeros([1, COLUMNS], dense_ptr.dtype.element_ty))
    for first in range(start, stop, RUN):
        total += _sum_run(sparse, dense_ptr, layout, column, first, tl.minimum(first + RUN, stop), TILE)
    return total


@triton.jit(do_not_specialize=_COUNTS)
def multiply_pieces(
    crow_ptr,
    col_ptr,
    values_ptr,
    order_ptr,
    dense_ptr,
    firsts_ptr,
    pieces_ptr,
    row_count,
    nnz,
    height,
    depth,
    shares,
    layout,
    MULTIPLES_OF_8: tl.constexpr,
    SHARE: tl.constexpr,
    TILE: tl.constexpr,
):
    """Find the first row that each share owns, and sum the shares that are pieces. One more share ends the rows."""
    layout = row_layout(layout, MULTIPLES_OF_8)
    rows, sparse = (crow_ptr, row_count, nnz), (col_ptr, values_ptr, order_ptr, nnz, depth)
    program = tl.program_id(0)
    share, column = (program % (shares + 1)).to(tl.int64), (program // (shares + 1)).to(tl.int64) * TILE[1]
    first = rows_before(rows, share * SHARE)
    tl.store(firsts_ptr + share, first, column == 0)
    is_piece, row, entry = find_piece(rows, first, share, SHARE)
    if is_piece:
        matrix_ptr = dense_ptr + _matrix_of(row, height) * layout[2]
        total = _sum_entries(sparse, matrix_ptr, layout, column, entry, entry + SHARE, TILE)
        columns = column + tl.arange(0, TILE[1])[None, :]
        tl.store(pieces_ptr + share * layout[0] + columns, total, columns < layout[0])


@triton.jit(do_not_specialize=_COUNTS)
def multiply_rows(
    crow_ptr,
    col_ptr,
    values_ptr,
    order_ptr,
    dense_ptr,
    firsts_ptr,
    pieces_ptr,
    row_count,
    nnz,
    height,
    depth,
    shares,
    layout,
    out_ptr,
    addend_ptr,
    addend_strides,
    alpha: tl.float64,
    beta: tl.float64,
    MULTIPLES_OF_8: tl.constexpr,
    SHARE: tl.constexpr,
    TILE: tl.constexpr,
):
    """out = alpha * (sparse @ dense) + beta * addend. With an order, entry i has the value `values[order[i]]`."""
    layout = row_layout(layout, MULTIPLES_OF_8)
    FLOAT: tl.constexpr = pieces_ptr.dtype.element_ty
    rows, sparse = (crow_ptr, row_count, nnz), (col_ptr, values_ptr, order_ptr, nnz, depth)
    program = tl.program_id(0)
    share, column = (program % shares).to(tl.int64), (program // shares).to(tl.int64) * TILE[1]
    columns = column + tl.arange(0, TILE[1])[None, :]
    for row in range(tl.load(firsts_ptr + share), tl.load(firsts_ptr + share + 1)):
        start, stop = row_bounds(rows, row)
        matrix = _matrix_of(row, height)
        matrix_ptr = dense_ptr + matrix * layout[2]
        first, last, head_stop, tail_start = split_row(row, start, stop, SHARE)
        total = _sum_entries(sparse, matrix_ptr, layout, column, start, tl.where(first < last, head_stop, stop), TILE)
        if first < last:
            for piece in range(first, last):
                total += tl.load(pieces_ptr + piece * layout[0] + columns, columns < layout[0], 0)
            total += _sum_entries(sparse, matrix_ptr, layout, column, tail_start, stop, TILE)
        total *= tl.full([], alpha, FLOAT)
        if addend_ptr is not None:
            pointers = addend_ptr + matrix * addend_strides[0] + (row - matrix * height) * addend_strides[1]
            addend = tl.load(pointers + columns * addend_strides[2], columns < layout[0], 0)
            total += tl.full([], beta, FLOAT) * widen(addend)
        tl.store(out_ptr + row * layout[0] + columns, total, columns < layout[0])


@triton.jit
def _products(left_ptr, right_ptrs, found, columns, width):
    left = widen(tl.load(left_ptr + columns, columns < width, 0))
    right = tl.load(right_ptrs[:, None] + columns[None, :], found[:, None] & (columns < width)[None, :], 0)
    return widen(right) * left[None, :]


@triton.jit(do_not_specialize=_COUNTS[:-1])
def sample_product(
    crow_ptr,
    col_ptr,
    left_ptr,
    right_ptr,
    out_ptr,
    row_count,
    nnz,
    height,
    depth,
    left_layout,
    layout,
    alpha: tl.float64,
    LEFT_EIGHTS: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr,
    SHARE: tl.constexpr,
    TILE: tl.constexpr,
    IS_WIDE: tl.constexpr,
):
    """For each entry, alpha times the dot product of its row of `left` and its column's row of `right`."""
    ENTRIES: tl.constexpr = TILE[0]
    COLUMNS: tl.constexpr = TILE[1]
    left_layout, layout = row_layout(left_layout, LEFT_EIGHTS), row_layout(layout, MULTIPLES_OF_8)
    rows = crow_ptr, row_count, nnz
    place = tl.program_id(0).to(tl.int64) * SHARE
    columns = tl.arange(0, COLUMNS).to(tl.int64)
    for row in range(tl.maximum(rows_before(rows, place) - 1, 0), rows_before(rows, place + SHARE)):
        start, stop = row_bounds(rows, row)
        start, stop = tl.maximum(start, place - row - 1), tl.minimum(stop, place + SHARE - row - 1)
        matrix = _matrix_of(row, height)
        row_ptr = left_ptr + matrix * left_layout[2] + (row - matrix * height) * left_layout[1]
        matrix_ptr = right_ptr + matrix * layout[2]
        for entry in range(start, stop, ENTRIES):
            _prefetch(col_ptr, entry, nnz, matrix_ptr, layout[1], depth, TILE[2], TILE[3])
            entries = entry + tl.arange(0, ENTRIES).to(tl.int64)
            present = entries < stop if ENTRIES > 1 else tl.full([1], True, tl.int1)
            cols, found = _load_indices(col_ptr, entries, present, depth)
            right_ptrs = matrix_ptr + cols * layout[1]
            total = _products(row_ptr, right_ptrs, found, columns, layout[0])
            if IS_WIDE:
                for column in range(COLUMNS, layout[0], COLUMNS):
                    total += _products(row_ptr, right_ptrs, found, column + columns, layout[0])
            tl.store(out_ptr + entries, tl.sum(total, 1) * tl.full([], alpha, total.dtype), present)
