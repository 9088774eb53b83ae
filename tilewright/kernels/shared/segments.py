"""Sum the rows that share an id, in an order that depends only on their order in the input.

A segment is the run of one id among the sorted ids. A short one is summed by the kernel that uses its sum. A long one
is first cut into pieces, which `sum_pieces_kernel` sums side by side. Nothing is read back to the host.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.shared import math
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv, power_of_two
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec, Varying
from tilewright.runtime.targets import Target

# A segment of this many rows is long. No two pieces then start within one window of as many positions.
WINDOW = tl.constexpr(8)
_SHORTEST_PIECE_BITS = 7
ID_BLOCK = 1024
# On a CPU, torch sorts this many integers by radix, which is so much faster that it pays to pad a quarter as many.
_RADIX_SORT_SIZE = 32768


class Segments(NamedTuple):
    """The sorted ids, where each segment starts, how many there are, and the sums of pieces of 2^`piece_bits` rows."""

    ids: Spec
    starts: Spec
    distinct: Spec
    pieces: Spec
    piece_stride: int
    piece_bits: int


class Addends(NamedTuple):
    """The i-th sorted id came from position `p = order[i]`, and adds `rows[sources[p]] * scales[p]`."""

    order: Spec
    rows: Spec
    row_stride: int
    column_stride: int
    sources: Spec | None
    scales: Spec | None


@triton.jit(do_not_specialize=["count"])
def sort_keys_kernel(
    keys_ptr, ids_ptr, stride, count: tl.int64, padded, limit, skipped, SKIPS: tl.constexpr, BLOCK: tl.constexpr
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
def segment_starts_kernel(starts_ptr, distinct_ptr, numbers_ptr, count, BLOCK: tl.constexpr):
    """The last segment is that of the unused ids, so its number counts the others."""
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    number = tl.load(numbers_ptr + offs, offs < count, 0)
    previous = tl.load(numbers_ptr + offs - 1, (offs >= 1) & (offs < count), -1)
    tl.store(starts_ptr + number, offs, (offs < count) & (number != previous))
    if tl.program_id(0) == 0:
        tl.store(distinct_ptr, tl.load(numbers_ptr + count - 1))


@triton.jit
def _load_rows(addends, places, wanted, columns, width):
    """The rows at these places in the sorted order, widened and scaled."""
    positions = tl.load(addends.order + places, wanted, 0)
    sources = positions
    if addends.sources is not None:
        sources = tl.load(addends.sources + positions, wanted, 0).to(tl.int64)
    ptrs = addends.rows + sources[:, None] * addends.row_stride + columns[None, :] * addends.column_stride
    rows = math.widen(tl.load(ptrs, wanted[:, None] & (columns < width)[None, :], 0))
    if addends.scales is not None:
        rows *= tl.load(addends.scales + positions, wanted, 0).to(rows.dtype)[:, None]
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
    piece_bits = segments.piece_bits
    window, columns = split_program(segments.piece_stride, BLOCK_COLUMNS)
    segment = tl.load(numbers_ptr + window * WINDOW + (WINDOW - 1))
    if segment < tl.load(segments.distinct):
        start, stop = tl.load(segments.starts + segment), tl.load(segments.starts + segment + 1)
        offset = (window - start // WINDOW) * WINDOW
        piece, pieces = offset >> piece_bits, tl.maximum((stop - start) >> piece_bits, 1)
        if (stop - start >= WINDOW) & (piece << piece_bits == offset) & (piece < pieces):
            end = tl.where(piece == pieces - 1, stop, start + ((piece + 1) << piece_bits))
            total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), segments.pieces.dtype.element_ty)
            for first in range(start + offset, end, BLOCK_ROWS):
                places = first + tl.arange(0, BLOCK_ROWS)
                total += _load_rows(addends, places, places < end, columns, width)
            tl.store(segments.pieces + window * segments.piece_stride + columns, tl.sum(total, 0), columns < width)


@triton.jit
def segment_range(segments, share, SHARE: tl.constexpr):
    """The first segment of a program's share, and the one after its last. Most grids are larger than they need be."""
    return share * SHARE, tl.minimum(share * SHARE + SHARE, tl.load(segments.distinct))


@triton.jit
def sum_segments(segments, addends, width, first, stop, columns, BLOCK_ROWS: tl.constexpr):
    """For a tile of segments: their ids, their lengths, which are zero from `stop` on, and their sums."""
    numbers = first + tl.arange(0, BLOCK_ROWS)
    starts = tl.load(segments.starts + numbers, numbers < stop, 0)
    lengths = tl.load(segments.starts + numbers + 1, numbers < stop, 0) - starts
    ids = tl.load(segments.ids + starts, numbers < stop, 0).to(tl.int64)

    direct = tl.where(lengths < WINDOW, lengths, 0).to(tl.int32)
    total = _load_rows(addends, starts, direct > 0, columns, width)
    for row in range(1, tl.max(direct)):
        total += _load_rows(addends, starts + row, row < direct, columns, width)
    pieces = tl.where(lengths < WINDOW, 0, tl.maximum(lengths >> segments.piece_bits, 1)).to(tl.int32)
    for piece in range(tl.max(pieces)):
        windows = (starts + (tl.cast(piece, tl.int64) << segments.piece_bits)) // WINDOW
        mask = (piece < pieces)[:, None] & (columns < width)[None, :]
        total += tl.load(segments.pieces + windows[:, None] * segments.piece_stride + columns[None, :], mask, 0)
    return ids, lengths, total


@triton.jit
def sum_by_id_kernel(
    table_ptr, segments, addends, width, AVERAGE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    share, columns = split_program(width, BLOCK_COLUMNS)
    start, stop = segment_range(segments, share, STEPS * BLOCK_ROWS)
    for first in range(start, stop, BLOCK_ROWS):
        ids, lengths, total = sum_segments(segments, addends, width, first, stop, columns, BLOCK_ROWS)
        if AVERAGE:
            total = math.divide(total, tl.maximum(lengths, 1).to(total.dtype)[:, None])
        mask = (lengths > 0)[:, None] & (columns < width)[None, :]
        tl.store(table_ptr + ids[:, None] * width + columns[None, :], total, mask)


class SegmentTile(NamedTuple):
    """A program takes `steps` tiles of `rows` distinct ids.

    A piece of a frequent id is summed `piece_rows` at a time.
    """

    rows: int
    columns: int
    steps: int
    piece_rows: int
    num_warps: int = 4


@TileChoice
def segment_tile(target: Target, width: int) -> SegmentTile:
    if target.is_cpu:
        # Row by row, so that the arithmetic of one overlaps the cache misses of those ahead.
        columns = power_of_two(width, 16, 128)
        return SegmentTile(rows=1, columns=columns, steps=256, piece_rows=min(32, 1024 // columns))
    # Eight elements a thread make one 128-bit load of a 16-bit operand.
    columns = power_of_two(width, 8, 256)
    rows = 4 * target.warp_size * 8 // columns
    return SegmentTile(rows, columns, steps=1, piece_rows=rows)


def length_to_sort(count: int, like: Plan | Spec | Tensor) -> int:
    """To how many `count` integers should be padded before they are sorted on the device of `like`."""
    return max(count, _RADIX_SORT_SIZE) if count >= _RADIX_SORT_SIZE // 4 and like.device.type == "cpu" else count


def _sort_and_number(keys: Tensor, in_order: Tensor, order: Tensor, numbers: Tensor) -> None:
    torch.sort(keys, stable=True, out=(in_order, order))
    numbers[:1].zero_()
    torch.cumsum(in_order[1:] != in_order[:-1], 0, out=numbers[1:])


class Sorted(NamedTuple):
    """Sorted keys, the position that each came from, and the number of its segment. Then as in `Segments`."""

    ids: Spec
    order: Spec
    numbers: Spec
    starts: Spec
    distinct: Spec


def empty_keys(plan: Plan, count: int, are_narrow: bool) -> Spec:
    """After `count` ids comes at least one key that is unused. The narrowest type sorts fastest."""
    return plan.empty((length_to_sort(count + 1, plan),), torch.int32 if are_narrow else torch.int64)


def sort_keys(plan: Plan, keys: Spec, count: int) -> Sorted:
    sizes = (len(keys), len(keys), count + 1, 1)
    found = Sorted(plan.empty_like(keys), *(plan.empty((size,), torch.int64) for size in sizes))
    plan.glue(_sort_and_number, keys, found.ids, found.order, found.numbers)
    plan.launch(
        segment_starts_kernel, (cdiv(count + 1, ID_BLOCK),),
        starts_ptr=found.starts, distinct_ptr=found.distinct, numbers_ptr=found.numbers, count=count + 1,
        BLOCK=ID_BLOCK,
    )  # fmt: skip
    return found


def piece_bits(count: int) -> int:
    """Pieces of about the root of the count keep both their own sums and the sum over them short."""
    return max(_SHORTEST_PIECE_BITS, count.bit_length() // 2)


def sort_into_segments(
    plan: Plan,
    ids: Spec,
    rows: Spec,
    table_rows: int,
    skipped_id: int | None = None,
    sources: Spec | None = None,
    scales: Spec | None = None,
) -> tuple[int, dict[str, Any]]:
    """The number of programs and the arguments of a kernel that calls `sum_segments`.

    See `sum_by_id`. There must be at least one id and one column. The number of ids may be a `Length`.
    """
    count, width = len(ids), rows.shape[1]
    keys = empty_keys(plan, count, table_rows < 2**31)
    plan.launch(
        sort_keys_kernel, (cdiv(len(keys), ID_BLOCK),),
        keys_ptr=keys, ids_ptr=ids, stride=ids.stride(0), count=ids.exact_numel(), padded=len(keys), limit=table_rows,
        skipped=skipped_id or 0, SKIPS=skipped_id is not None, BLOCK=ID_BLOCK, debug=True, sanitize_overflow=False,
    )  # fmt: skip
    in_order, order, numbers, starts, distinct = sort_keys(plan, keys, count)

    tile, windows = segment_tile(plan.target, width), count // WINDOW.value
    blocks, pieces = cdiv(width, tile.columns), plan.empty((max(windows, 1), width), accumulator_dtype(rows.dtype))
    segments = Segments(in_order, starts, distinct, pieces, width, piece_bits(count))
    sources, scales = (None if each is None else plan.contiguous(each) for each in (sources, scales))
    addends = Addends(order, rows, rows.stride(0), rows.stride(1), sources, scales)
    common = dict(segments=segments, addends=addends, width=width, BLOCK_COLUMNS=tile.columns, num_warps=tile.num_warps)
    plan.launch(sum_pieces_kernel, (windows * blocks,), **common, numbers_ptr=numbers, BLOCK_ROWS=tile.piece_rows)
    shares = cdiv(min(count, table_rows), tile.rows * tile.steps)
    return shares * blocks, dict(common, BLOCK_ROWS=tile.rows, STEPS=tile.steps)


def sum_by_id(
    plan: Plan,
    ids: Varying,
    rows: Varying,
    table_rows: int,
    skipped_id: int | None = None,
    sources: Varying | None = None,
    scales: Varying | None = None,
    average: bool = False,
) -> Spec:
    """A table of zeros, in the dtype of `rows`, to whose row `ids[i]` is added `rows[sources[i]] * scales[i]`.

    `ids` is 1-D, int32 or int64, and is checked against `table_rows`. `rows` is 2-D with any strides. Without
    `sources`, position i takes row i; sources are trusted. `skipped_id` may lie outside the table, and the source and
    scale of its positions are never read. `average` divides each row by the number of times that its id occurs.
    """
    table = plan.zeros((table_rows, rows.shape[1]), rows.dtype)
    if len(ids) and rows.shape[1]:
        programs, arguments = sort_into_segments(plan, ids, rows, table_rows, skipped_id, sources, scales)
        plan.launch(sum_by_id_kernel, (programs,), **arguments, table_ptr=table, AVERAGE=average)
    return table


def id_error(ids: Tensor, table_rows: int, skipped_id: int | None = None) -> IndexError:
    """Names the id on which `sort_keys_kernel` failed."""
    bad = next(each for each in ids.flatten().tolist() if each != skipped_id and not 0 <= each < table_rows)
    return IndexError(f"id {bad} is out of range for a table of {table_rows} rows")


_sum_by_id = planned(sum_by_id)


def sum_rows_by_id(
    ids: Tensor,
    rows: Tensor,
    table_rows: int,
    *,
    skipped_id: int | None = None,
    sources: Tensor | None = None,
    scales: Tensor | None = None,
    average: bool = False,
) -> Tensor:
    """Run `sum_by_id`."""
    try:
        return _sum_by_id(ids, rows, table_rows, skipped_id, sources, scales, average)
    except KernelAssertionError:
        raise id_error(ids, table_rows, skipped_id) from None
