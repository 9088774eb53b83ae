"""Sum the rows that share an id, in an order that depends only on their order in the input.

A segment is the run of one id among the sorted ids. A short one is summed by the kernel that uses its sum. A long one
is first cut into pieces, which `sum_pieces_kernel` sums side by side. `Segments.arguments` describes the two tuples.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared import math

# A segment of this many rows is long. No two pieces then start within one window of as many positions.
WINDOW = tl.constexpr(8)


@triton.jit
def sort_keys_kernel(
    keys_ptr, ids_ptr, stride, count, padded, limit, skipped, SKIPS: tl.constexpr, BLOCK: tl.constexpr
):
    """An id that takes no part becomes `limit`, and so sorts last."""
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(ids_ptr + offs * stride, offs < count, 0).to(tl.int64)
    inside = (ids >= 0) & (ids < limit)
    unused = offs >= count
    if SKIPS:
        unused |= ids == skipped
    tl.device_assert(tl.min((inside | unused).to(tl.int32)) == 1, "an id is out of range for its table")
    tl.store(keys_ptr + offs, tl.where(inside & ~unused, ids, limit), offs < padded)


@triton.jit
def segment_starts_kernel(starts_ptr, numbers_ptr, count, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    number = tl.load(numbers_ptr + offs, offs < count, 0)
    previous = tl.load(numbers_ptr + offs - 1, (offs >= 1) & (offs < count), -1)
    tl.store(starts_ptr + number, offs, (offs < count) & (number != previous))


@triton.jit
def _load_rows(addends, places, wanted, columns, width):
    """The rows at these places in the sorted order, widened and scaled."""
    order_ptr, values_ptr, stride_row, stride_column = addends[0], addends[1], addends[2], addends[3]
    positions = tl.load(order_ptr + places, wanted, 0)
    sources = positions
    if addends[4] is not None:
        sources = tl.load(addends[4] + positions, wanted, 0).to(tl.int64)
    ptrs = values_ptr + sources[:, None] * stride_row + columns[None, :] * stride_column
    rows = math.widen(tl.load(ptrs, wanted[:, None] & (columns < width)[None, :], 0))
    if addends[5] is not None:
        rows *= tl.load(addends[5] + positions, wanted, 0).to(rows.dtype)[:, None]
    return rows


@triton.jit
def split_program(width, BLOCK_COLUMNS: tl.constexpr):
    """This program's share of the rows, and its columns."""
    blocks = math.cdiv(tl.cast(width, tl.int64), BLOCK_COLUMNS)
    program = tl.program_id(0).to(tl.int64)
    return program // blocks, program % blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)


@triton.jit
def sum_pieces_kernel(segments, addends, width, numbers_ptr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """A program sums the piece that starts in its window, if one does. The last piece takes the remainder too."""
    _, starts_ptr, count_ptr, pieces_ptr, piece_bits = segments
    window, columns = split_program(width, BLOCK_COLUMNS)
    segment = tl.load(numbers_ptr + window * WINDOW + (WINDOW - 1))
    if segment < tl.load(count_ptr):
        start, stop = tl.load(starts_ptr + segment), tl.load(starts_ptr + segment + 1)
        offset = (window - start // WINDOW) * WINDOW
        piece, pieces = offset >> piece_bits, tl.maximum((stop - start) >> piece_bits, 1)
        if (stop - start >= WINDOW) & (piece << piece_bits == offset) & (piece < pieces):
            end = tl.where(piece == pieces - 1, stop, start + ((piece + 1) << piece_bits))
            total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), pieces_ptr.dtype.element_ty)
            for first in range(start + offset, end, BLOCK_ROWS):
                places = first + tl.arange(0, BLOCK_ROWS)
                total += _load_rows(addends, places, places < end, columns, width)
            tl.store(pieces_ptr + window * width + columns, tl.sum(total, 0), columns < width)


@triton.jit
def segment_range(segments, share, SHARE: tl.constexpr):
    """The first segment of a program's share, and the one after its last. Most grids are larger than they need be."""
    return share * SHARE, tl.minimum(share * SHARE + SHARE, tl.load(segments[2]))


@triton.jit
def prefetch_row(row_ptr, columns, stride, width):
    """On a CPU, a volatile load that nothing reads is a prefetch."""
    tl.load(row_ptr + columns * stride, columns < width, volatile=True)


@triton.jit
def prefetch_segment(segments, addends, width, number, columns):
    """Ask for the rows that `sum_segments` will add, and return the segment's id."""
    start, stop = tl.load(segments[1] + number), tl.load(segments[1] + number + 1)
    if stop - start >= WINDOW:
        prefetch_row(segments[3] + start // WINDOW * width, columns, 1, width)
    else:
        for place in range(start, stop):
            source = tl.load(addends[0] + place)
            if addends[4] is not None:
                source = tl.load(addends[4] + source).to(tl.int64)
            prefetch_row(addends[1] + source * addends[2], columns, addends[3], width)
    return tl.load(segments[0] + start).to(tl.int64)


@triton.jit
def sum_segments(segments, addends, width, first, stop, columns, BLOCK_ROWS: tl.constexpr):
    """For a tile of segments: their ids, their lengths, which are zero from `stop` on, and their sums."""
    keys_ptr, starts_ptr, _, pieces_ptr, piece_bits = segments
    numbers = first + tl.arange(0, BLOCK_ROWS)
    starts = tl.load(starts_ptr + numbers, numbers < stop, 0)
    lengths = tl.load(starts_ptr + numbers + 1, numbers < stop, 0) - starts
    ids = tl.load(keys_ptr + starts, numbers < stop, 0).to(tl.int64)

    direct = tl.where(lengths < WINDOW, lengths, 0).to(tl.int32)
    total = _load_rows(addends, starts, direct > 0, columns, width)
    for row in range(1, tl.max(direct)):
        total += _load_rows(addends, starts + row, row < direct, columns, width)
    pieces = tl.where(lengths < WINDOW, 0, tl.maximum(lengths >> piece_bits, 1)).to(tl.int32)
    for piece in range(tl.max(pieces)):
        windows = (starts + (tl.cast(piece, tl.int64) << piece_bits)) // WINDOW
        mask = (piece < pieces)[:, None] & (columns < width)[None, :]
        total += tl.load(pieces_ptr + windows[:, None] * width + columns[None, :], mask, 0)
    return ids, lengths, total


@triton.jit
def sum_by_id_kernel(
    segments,
    addends,
    width,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    AHEAD: tl.constexpr,
    table_ptr,
    AVERAGE: tl.constexpr,
):
    share, columns = split_program(width, BLOCK_COLUMNS)
    start, stop = segment_range(segments, share, STEPS * BLOCK_ROWS)
    for first in range(start, stop, BLOCK_ROWS):
        if AHEAD > 0:
            if first + AHEAD < stop:
                later = prefetch_segment(segments, addends, width, first + AHEAD, columns)
                prefetch_row(table_ptr + later * width, columns, 1, width)
        ids, lengths, total = sum_segments(segments, addends, width, first, stop, columns, BLOCK_ROWS)
        if AVERAGE:
            total = math.divide(total, tl.maximum(lengths, 1).to(total.dtype)[:, None])
        mask = (lengths > 0)[:, None] & (columns < width)[None, :]
        tl.store(table_ptr + ids[:, None] * width + columns[None, :], total, mask)
