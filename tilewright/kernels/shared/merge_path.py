"""Divide the rows of a CSR matrix evenly among programs, however long or empty they are.

Lay the rows end to end, each as one place for itself and then one for each entry. A share is a fixed number of
places. It owns the rows that start in it. A share that lies wholly within one row is a piece: a first launch reduces
it, and the row's owner takes that result in place of the entries.

Offsets are clamped as they are read, so wrong ones lead nowhere outside the entries, and every row has an owner.
"""

from typing import NamedTuple

import triton
import triton.language as tl


class Rows(NamedTuple):
    """If there are only as many offsets as rows, the last row ends with the entries."""

    offsets_ptr: tl.tensor
    offset_count: tl.tensor
    row_count: tl.tensor
    nnz: tl.tensor


@triton.jit
def rows_before(rows, place):
    """How many rows start before this place."""
    low, high = tl.cast(0, tl.int64), tl.cast(rows.row_count, tl.int64)
    while low < high:
        middle = (low + high) >> 1
        start = tl.load(rows.offsets_ptr + middle).to(tl.int64)
        is_before = tl.minimum(tl.maximum(start, 0), rows.nnz) + middle < place
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
    return low


@triton.jit
def row_bounds(rows, row, ASSERTS: tl.constexpr = False):
    start, has_stop = tl.load(rows.offsets_ptr + row).to(tl.int64), row + 1 < rows.offset_count
    stop = tl.where(has_stop, tl.load(rows.offsets_ptr + row + 1, has_stop, 0).to(tl.int64), rows.nnz)
    if ASSERTS:
        valid = (start >= 0) & (start <= stop) & (stop <= rows.nnz) & ((row > 0) | (start == 0))
        tl.device_assert(valid, "the offsets must rise from 0 to at most the number of ids")
    stop = tl.maximum(tl.minimum(stop, rows.nnz), 0)
    return tl.minimum(tl.maximum(start, 0), stop), stop


@triton.jit
def find_piece(rows, first_row, share, SHARE: tl.constexpr):
    """Whether a share is a piece, and if so of which row and from which entry. `first_row` rows start before it."""
    row = tl.maximum(first_row - 1, 0)
    start, stop = row_bounds(rows, row)
    entry = share * SHARE - row - 1
    return (entry >= start) & (entry + SHARE <= stop), row, entry


@triton.jit
def split_row(row, start, stop, SHARE: tl.constexpr):
    """The range of a row's pieces, where the entries before them stop, and where those after them start."""
    first, last = (start + row) // SHARE + 1, (stop + row + 1) // SHARE
    head_stop, tail_start = first * SHARE - row - 1, last * SHARE - row - 1
    return first, last, tl.where(first < last, head_stop, stop), tl.where(first < last, tail_start, stop)
