"""Kernels that reduce bags of rows. A program takes STEPS bags in turn, and BLOCK_ROWS ids of a bag at a time.

So that a long bag is shared among programs, the positions are also cut into chunks of CHUNK. `reduce_chunks` reduces
those that lie wholly in one bag, and `reduce_bags` takes their results in place of their ids.

The state of a reduction has, for each row of the tile: its value, the position of each column's maximum, its count of
ids other than padding, and the position of the first of those.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared.gather import (
    RowLayout,
    load_ids,
    load_rows,
    program_share,
    row_layout,
)
from tilewright.kernels.shared.math import divide, widen

_COUNTS = ["count", "table_rows", "padding", "offset_count", "bag_count"]
_NOWHERE = tl.constexpr(2**31 - 1)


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


@triton.jit
def _bag_bounds(offsets_ptr, bag, offset_count, count):
    """A bag whose offsets are wrong is empty."""
    start = tl.load(offsets_ptr + bag)
    stop = tl.load(offsets_ptr + bag + 1, bag + 1 < offset_count, count)
    valid = (start >= 0) & (start <= stop) & (stop <= count) & ((bag > 0) | (start == 0))
    tl.device_assert(valid, "the offsets of the bags must rise from 0 to at most the number of ids")
    return tl.where(valid, start, 0), tl.where(valid, stop, 0)


@triton.jit
def _search(offsets_ptr, positions, first, choices):
    """For each position, the last of `choices` offsets from `first` on that is not beyond it."""
    bags = tl.zeros_like(positions) + first
    choices = tl.cast(choices, tl.int64)
    while choices > 1:
        half = choices // 2
        bags = tl.where(tl.load(offsets_ptr + bags + half) <= positions, bags + half, bags)
        choices -= half
    return bags


@triton.jit
def _empty_state(table_ptr, MODE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    value = widen(tl.full([ROWS, COLUMNS], float("-inf") if MODE == "max" else 0, table_ptr.dtype.element_ty))
    nowhere = tl.full([ROWS], _NOWHERE, tl.int32)
    return value, tl.full([ROWS, COLUMNS], _NOWHERE, tl.int32), tl.zeros([ROWS], tl.int64), nowhere


@triton.jit
def _add_ids(state, table, ids, start, stop, column, MODE: tl.constexpr, PREFETCH: tl.constexpr):
    """These positions must be later than any in the state. A maximum ignores NaN."""
    value, winners, sizes, firsts = state
    table_ptr, layout, table_rows = table
    ids_ptr, sample_weights_ptr, count, padding = ids
    ROWS: tl.constexpr = value.shape[0]
    columns = column + tl.arange(0, value.shape[1])
    for position in range(start, stop, ROWS):
        prefetch_later_row(table, ids_ptr, position, count, column, PREFETCH)
        positions = position + tl.arange(0, ROWS).to(tl.int64)
        present = positions < stop if ROWS > 1 else tl.full([1], True, tl.int1)
        rows, found = load_ids(ids_ptr, positions, present, table_rows)
        found &= rows != padding
        x = widen(load_rows(table_ptr, layout, rows, found, columns))
        if MODE == "max":
            wins = found[:, None] & (x > value)
            winners = tl.where(wins, positions.to(tl.int32)[:, None], winners)
            value = tl.where(wins, x, value)
            firsts = tl.minimum(firsts, tl.where(found, positions.to(tl.int32), _NOWHERE))
        elif sample_weights_ptr is None:
            value += x
        else:
            value += x * widen(tl.load(sample_weights_ptr + positions, found, 0))[:, None]
        sizes += found.to(tl.int64)
    return value, winners, sizes, firsts


@triton.jit
def _add_chunks(state, chunk_results, start, stop, width, columns, MODE: tl.constexpr):
    value, winners, sizes, firsts = state
    values_ptr, winners_ptr, facts_ptr = chunk_results
    for chunk in range(start, stop, value.shape[0]):
        chunks = chunk + tl.arange(0, value.shape[0]).to(tl.int64)
        present = chunks < stop
        x = load_rows(values_ptr, RowLayout(width, width, 1), chunks, present, columns)
        if MODE == "max":
            wins = present[:, None] & (x > value)
            winners = tl.where(
                wins, load_rows(winners_ptr, RowLayout(width, width, 1), chunks, present, columns), winners
            )
            value = tl.where(wins, x, value)
            firsts = tl.minimum(firsts, tl.load(facts_ptr + 2 * chunks + 1, present, _NOWHERE))
        else:
            value += x
        sizes += tl.load(facts_ptr + 2 * chunks, present, 0)
    return value, winners, sizes, firsts


@triton.jit
def _merge_rows(state, MODE: tl.constexpr):
    """The state of one row. Of equal maxima, the first wins."""
    values, winners, sizes, firsts = state
    if values.shape[0] > 1:
        if MODE == "max":
            best = tl.max(values, 0, keep_dims=True)
            winners = tl.min(tl.where(values == best, winners, _NOWHERE), 0, keep_dims=True)
            values = best
        else:
            values = tl.sum(values, 0, keep_dims=True)
    return values, winners, tl.sum(sizes), tl.min(firsts)


@triton.jit(do_not_specialize=_COUNTS)
def reduce_chunks(
    table_ptr,
    ids_ptr,
    offsets_ptr,
    sample_weights_ptr,
    chunk_results,
    count,
    table_rows,
    padding,
    offset_count,
    bag_count,
    layout,
    MODE: tl.constexpr,
    CHUNK: tl.constexpr,
    PREFETCH: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    layout = row_layout(layout, MULTIPLES_OF_8)
    table, ids = (table_ptr, layout, table_rows), (ids_ptr, sample_weights_ptr, count, padding)
    chunk, column = program_share(layout[0], 1, BLOCK_COLUMNS)
    start = chunk * CHUNK
    _, stop = _bag_bounds(offsets_ptr, _search(offsets_ptr, start, 0, bag_count), offset_count, count)
    if start + CHUNK <= stop:
        state = _empty_state(table_ptr, MODE, BLOCK_ROWS, BLOCK_COLUMNS)
        state = _add_ids(state, table, ids, start, start + CHUNK, column, MODE, PREFETCH)
        value, winners, size, first = _merge_rows(state, MODE)
        columns = column + tl.arange(0, BLOCK_COLUMNS)[None, :]
        tl.store(chunk_results[0] + chunk * layout[0] + columns, value, columns < layout[0])
        tl.store(chunk_results[2] + 2 * chunk, size, column == 0)
        if MODE == "max":
            tl.store(chunk_results[1] + chunk * layout[0] + columns, winners, columns < layout[0])
            tl.store(chunk_results[2] + 2 * chunk + 1, first, column == 0)


@triton.jit(do_not_specialize=_COUNTS)
def reduce_bags(
    table_ptr,
    ids_ptr,
    offsets_ptr,
    sample_weights_ptr,
    chunk_results,
    out_ptr,
    winners_ptr,
    sizes_ptr,
    count,
    table_rows,
    padding,
    offset_count,
    bag_count,
    layout,
    MODE: tl.constexpr,
    CHUNK: tl.constexpr,
    STEPS: tl.constexpr,
    PREFETCH: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    layout = row_layout(layout, MULTIPLES_OF_8)
    table, ids = (table_ptr, layout, table_rows), (ids_ptr, sample_weights_ptr, count, padding)
    first_bag, column = program_share(layout[0], STEPS, BLOCK_COLUMNS)
    columns = column + tl.arange(0, BLOCK_COLUMNS)
    is_column = (columns < layout[0])[None, :]
    for bag in range(first_bag, tl.minimum(first_bag + STEPS, bag_count)):
        start, stop = _bag_bounds(offsets_ptr, bag, offset_count, count)
        first_chunk, last_chunk = (start + CHUNK - 1) // CHUNK, stop // CHUNK
        head_stop = tl.where(first_chunk < last_chunk, first_chunk * CHUNK, stop)
        tail_start = tl.where(first_chunk < last_chunk, last_chunk * CHUNK, stop)
        state = _empty_state(table_ptr, MODE, BLOCK_ROWS, BLOCK_COLUMNS)
        state = _add_ids(state, table, ids, start, head_stop, column, MODE, PREFETCH)
        state = _add_chunks(state, chunk_results, first_chunk, last_chunk, layout[0], columns, MODE)
        state = _add_ids(state, table, ids, tail_start, stop, column, MODE, PREFETCH)
        value, winners, size, first = _merge_rows(state, MODE)
        places = bag * layout[0] + columns[None, :]
        if MODE == "max":
            # As in torch, the first row stands until a greater one comes, even if it is NaN. An empty bag reads zeros.
            # These are tiles because the interpreter of Triton 3.9 cannot broadcast a scalar comparison into a mask.
            zero = tl.zeros([1, 1], tl.int32)
            row, found = load_ids(ids_ptr, first + zero, size + zero > 0, table_rows)
            x = widen(tl.load(table_ptr + row * layout[1] + columns[None, :] * layout[2], found & is_column, 0))
            tl.store(winners_ptr + places, tl.where(value > x, winners, first), is_column)
            value = tl.where(value > x, value, x)
        elif MODE == "mean":
            value = divide(value, tl.full(value.shape, tl.maximum(size, 1), value.dtype))
        tl.store(out_ptr + places, value, is_column)
        tl.store(sizes_ptr + bag, size, column == 0)


@triton.jit(do_not_specialize=["count", "offset_count", "bag_count"])
def locate_bags(offsets_ptr, sizes_ptr, bags_ptr, shares_ptr, count, offset_count, bag_count, BLOCK: tl.constexpr):
    """Each position's bag, or -1 beyond the last one, and its share of that bag's mean."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    positions = start + tl.arange(0, BLOCK)
    # Two searches for the block's ends leave a short one for each position.
    ends = _search(offsets_ptr, start + tl.arange(0, 2) * (BLOCK - 1), 0, offset_count)
    first = tl.min(ends)
    bags = _search(offsets_ptr, positions, first, tl.max(ends) - first + 1)
    tl.store(bags_ptr + positions, tl.where(bags < bag_count, bags, -1), positions < count)
    if shares_ptr is not None:
        FLOAT: tl.constexpr = shares_ptr.dtype.element_ty
        sizes = tl.maximum(tl.load(sizes_ptr + bags, bags < bag_count, 1), 1).to(FLOAT)
        tl.store(shares_ptr + positions, divide(tl.full([BLOCK], 1, FLOAT), sizes), positions < count)
