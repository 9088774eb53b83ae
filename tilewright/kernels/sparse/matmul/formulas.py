"""Divide a CSR matrix evenly among programs, however long or empty its rows are.

Lay the rows end to end, each as one place for itself and then one for each entry. A share is a fixed number of
places. It owns the rows that start in it. A share that lies wholly within one row is a piece: a first launch reduces
it, and the row's owner takes that result in place of the entries.

`rows` is the pointer to the CSR offsets, the number of rows, and the number of entries.
"""

import triton
import triton.language as tl


@triton.jit
def rows_before(rows, place):
    """How many rows start before this place."""
    low, high = tl.cast(0, tl.int64), tl.cast(rows[1], tl.int64)
    while low < high:
        middle = (low + high) >> 1
        is_before = tl.load(rows[0] + middle) + middle < place
        low, high = tl.where(is_before, middle + 1, low), tl.where(is_before, high, middle)
    return low


@triton.jit
def row_bounds(rows, row):
    """Clamped, since a layer's offsets can be overwritten after they were checked."""
    start, stop = tl.load(rows[0] + row).to(tl.int64), tl.load(rows[0] + row + 1).to(tl.int64)
    stop = tl.maximum(tl.minimum(stop, rows[2]), 0)
    return tl.minimum(tl.maximum(start, 0), stop), stop


@triton.jit
def find_piece(rows, first, share, SHARE: tl.constexpr):
    """Whether a share is a piece, and if so of which row and from which entry. `first` rows start before it."""
    row = tl.maximum(first - 1, 0)
    start, stop = row_bounds(rows, row)
    entry = share * SHARE - row - 1
    return (entry >= start) & (entry + SHARE <= stop), row, entry


@triton.jit
def split_row(row, start, stop, SHARE: tl.constexpr):
    """The range of a row's pieces, where the entries before them stop, and where those after them start."""
    first, last = (start + row) // SHARE + 1, (stop + row + 1) // SHARE
    return first, last, first * SHARE - row - 1, last * SHARE - row - 1
