"""Kernels that reduce bags of rows. The bags of a tile advance together, one id each a step.

So that a long bag is shared among programs, the positions are also cut into chunks of CHUNK. `reduce_chunks` reduces
those that lie wholly in one bag, and `reduce_bags` takes their results in place of their ids.

A reduction's state is its value, the position of each column's maximum, its count of rows, and the first row's position.
"""

import triton
import triton.language as tl

from tilewright.kernels.embedding.kernels import load_ids, load_rows, program_tile, row_layout, store_rows
from tilewright.kernels.math import cdiv, divide, widen

_COUNTS = ["count", "table_rows", "padding", "offset_count", "bag_count"]


@triton.jit
def _bag_bounds(offsets_ptr, bags, present, offset_count, count):
    """A bag whose offsets are wrong is empty."""
    starts = tl.load(offsets_ptr + bags, present, 0)
    has_next = bags + 1 < offset_count
    stops = tl.where(has_next, tl.load(offsets_ptr + bags + 1, present & has_next, 0), count)
    valid = present & (starts >= 0) & (starts <= stops) & (stops <= count) & ((bags > 0) | (starts == 0))
    tl.device_assert(valid == present, "the offsets of the bags must rise from 0 to at most the number of ids")
    return tl.where(valid, starts, 0), tl.where(valid, stops, 0)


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
def _reduce_ids(table, ids, starts, lengths, gap_starts, gaps, columns, MODE: tl.constexpr):
    """Reduce `lengths` ids from `starts` on, jumping over `gaps` positions at `gap_starts`. A maximum ignores NaN."""
    table_ptr, layout, table_rows = table
    ids_ptr, sample_weights_ptr, padding = ids
    SHAPE: tl.constexpr = (starts.shape[0], columns.shape[0])
    value = widen(tl.full(SHAPE, float("-inf") if MODE == "max" else 0, table_ptr.dtype.element_ty))
    winners = tl.full(SHAPE, -1, tl.int32)
    sizes = tl.zeros_like(starts)
    firsts = tl.zeros_like(starts)
    for step in range(tl.max(lengths.to(tl.int32))):
        positions = starts + step
        positions = tl.where(positions < gap_starts, positions, positions + gaps)
        rows, found = load_ids(ids_ptr, positions, step < lengths, table_rows)
        found &= rows != padding
        x = widen(load_rows(table_ptr, layout, rows, found, columns))
        if MODE == "max":
            wins = found[:, None] & (x > value)
            winners = tl.where(wins, positions.to(tl.int32)[:, None], winners)
            value = tl.where(wins, x, value)
            firsts = tl.where(sizes == 0, positions, firsts)
        elif sample_weights_ptr is None:
            value += x
        else:
            value += x * widen(tl.load(sample_weights_ptr + positions, found, 0))[:, None]
        sizes += found.to(tl.int64)
    return value, winners, sizes, firsts


@triton.jit(do_not_specialize=_COUNTS)
def reduce_chunks(
    table_ptr,
    ids_ptr,
    offsets_ptr,
    sample_weights_ptr,
    chunk_values_ptr,
    chunk_winners_ptr,
    chunk_facts_ptr,
    count,
    table_rows,
    padding,
    offset_count,
    bag_count,
    layout,
    MODE: tl.constexpr,
    CHUNK: tl.constexpr,
    EIGHTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    layout = row_layout(layout, EIGHTS)
    packed = layout[0], layout[0], 1
    chunks, columns = program_tile(layout[0], BLOCK_ROWS, BLOCK_COLUMNS)
    starts = chunks * CHUNK
    bags = _search(offsets_ptr, starts, 0, bag_count)
    _, stops = _bag_bounds(offsets_ptr, bags, starts < count, offset_count, count)
    whole = starts + CHUNK <= stops
    table, ids = (table_ptr, layout, table_rows), (ids_ptr, sample_weights_ptr, padding)
    value, winners, sizes, firsts = _reduce_ids(table, ids, starts, tl.where(whole, CHUNK, 0), 0, 0, columns, MODE)
    store_rows(chunk_values_ptr, packed, chunks, whole, columns, value)
    if MODE == "max":
        store_rows(chunk_winners_ptr, packed, chunks, whole, columns, winners)
    if tl.min(columns) == 0:
        tl.store(chunk_facts_ptr + 2 * chunks, sizes, whole)
        tl.store(chunk_facts_ptr + 2 * chunks + 1, firsts, whole)


@triton.jit
def _add_chunks(state, chunk_results, first_chunks, chunk_counts, packed, columns, MODE: tl.constexpr):
    value, winners, sizes, firsts = state
    chunk_values_ptr, chunk_winners_ptr, chunk_facts_ptr = chunk_results
    for step in range(tl.max(chunk_counts)):
        chunks, present = first_chunks + step, step < chunk_counts
        x = load_rows(chunk_values_ptr, packed, chunks, present, columns)
        size = tl.load(chunk_facts_ptr + 2 * chunks, present, 0)
        if MODE == "max":
            at = load_rows(chunk_winners_ptr, packed, chunks, present, columns)
            wins = present[:, None] & ((x > value) | ((x == value) & (at < winners)))
            winners = tl.where(wins, at, winners)
            value = tl.where(wins, x, value)
            first = tl.load(chunk_facts_ptr + 2 * chunks + 1, present, 0)
            firsts = tl.where((size > 0) & ((sizes == 0) | (first < firsts)), first, firsts)
        else:
            value += x
        sizes += size
    return value, winners, sizes, firsts


@triton.jit(do_not_specialize=_COUNTS)
def reduce_bags(
    table_ptr,
    ids_ptr,
    offsets_ptr,
    sample_weights_ptr,
    chunk_values_ptr,
    chunk_winners_ptr,
    chunk_facts_ptr,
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
    EIGHTS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    layout = row_layout(layout, EIGHTS)
    packed = layout[0], layout[0], 1
    bags, columns = program_tile(layout[0], BLOCK_ROWS, BLOCK_COLUMNS)
    present = bags < bag_count
    starts, stops = _bag_bounds(offsets_ptr, bags, present, offset_count, count)
    first_chunks = cdiv(starts, CHUNK)
    chunk_counts = tl.maximum(stops // CHUNK - first_chunks, 0)
    gaps = chunk_counts * CHUNK
    table, ids = (table_ptr, layout, table_rows), (ids_ptr, sample_weights_ptr, padding)
    state = _reduce_ids(table, ids, starts, stops - starts - gaps, first_chunks * CHUNK, gaps, columns, MODE)
    chunk_results = chunk_values_ptr, chunk_winners_ptr, chunk_facts_ptr
    value, winners, sizes, firsts = _add_chunks(state, chunk_results, first_chunks, chunk_counts, packed, columns, MODE)
    if MODE == "max":
        # As in torch, the first row stands until a greater one comes, even if it is NaN. An empty bag reads zeros.
        rows, found = load_ids(ids_ptr, firsts, sizes > 0, table_rows)
        x = widen(load_rows(table_ptr, layout, rows, found, columns))
        beaten = value > x
        value = tl.where(beaten, value, x)
        store_rows(winners_ptr, packed, bags, present, columns, tl.where(beaten, winners, firsts.to(tl.int32)[:, None]))
    elif MODE == "mean":
        value = divide(value, tl.broadcast_to(tl.maximum(sizes, 1).to(value.dtype)[:, None], value.shape))
    store_rows(out_ptr, packed, bags, present, columns, value)
    if tl.min(columns) == 0:
        tl.store(sizes_ptr + bags, sizes, present)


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
