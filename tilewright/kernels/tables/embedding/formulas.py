"""Access to the rows of a table. Offsets are always 64-bit, which costs one product a row."""

import triton
import triton.language as tl

from tilewright.kernels.shared.math import assume_multiples_of_8, cdiv


@triton.jit
def program_share(width, SHARE: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """The first of this program's SHARE items, and its first column. Ids are checked even if there is no column."""
    across = tl.maximum(cdiv(width, BLOCK_COLUMNS), 1)
    program = tl.program_id(0)
    return (program // across).to(tl.int64) * SHARE, (program % across).to(tl.int64) * BLOCK_COLUMNS


@triton.jit
def row_layout(layout, MULTIPLES_OF_8: tl.constexpr):
    """A table's width, and the strides of its rows and of its columns."""
    if MULTIPLES_OF_8 is not None:
        layout = assume_multiples_of_8(layout, MULTIPLES_OF_8, 0)
    return layout


@triton.jit
def load_rows(table_ptr, layout, rows, wanted, columns):
    pointers = table_ptr + rows[:, None] * layout[1] + columns[None, :] * layout[2]
    return tl.load(pointers, wanted[:, None] & (columns < layout[0])[None, :], 0)


@triton.jit
def store_rows(table_ptr, layout, rows, wanted, columns, values):
    pointers = table_ptr + rows[:, None] * layout[1] + columns[None, :] * layout[2]
    tl.store(pointers, values, wanted[:, None] & (columns < layout[0])[None, :])


@triton.jit
def load_ids(ids_ptr, positions, present, table_rows):
    """The ids, and which of them name a row."""
    ids = tl.load(ids_ptr + positions, present, 0).to(tl.int64)
    found = present & (ids.to(tl.uint64) < tl.cast(table_rows, tl.uint64))
    tl.device_assert(found == present, "an id is outside the embedding table")
    return tl.where(found, ids, 0), found


@triton.jit
def prefetch_later_row(table, ids_ptr, position, count, column, PREFETCH: tl.constexpr):
    """Have a CPU start to fetch the row of a later id. PREFETCH is the distance, and the shape of what to fetch.

    A volatile load that nothing reads is a prefetch there. Its address is clamped to the table.
    """
    if PREFETCH is not None:
        table_ptr, layout, table_rows = table
        LINES: tl.constexpr = PREFETCH[1]
        LINE: tl.constexpr = PREFETCH[2]
        row = tl.load(ids_ptr + tl.minimum(position + PREFETCH[0], count - 1)).to(tl.int64)
        last = (tl.cast(table_rows, tl.int64) - 1) * layout[1] + layout[0] - LINES * LINE
        start = tl.maximum(tl.minimum(row * layout[1] + column, last), 0)
        tl.load(table_ptr + start + tl.arange(0, LINES * LINE), volatile=True)
