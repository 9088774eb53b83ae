"""The rows that the sparse gradients of several tables touch, found with one sort and visited with one launch.

The tables' rows are numbered end to end, so the sorted ids keep each table's together, in the places that its gradient
would have among all of them. A kernel takes `find_work` and then `sum_rows`. segments.py does the summing.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.shared import math
from tilewright.kernels.shared.catalog import (
    ASSERTING,
    Catalog,
    Extents,
    find_entry,
    make_catalog,
    read,
    rounded_up,
    starts_of,
    target_of,
    usual_width,
)
from tilewright.kernels.shared.segments import (
    ID_BLOCK,
    WINDOW,
    Addends,
    Segments,
    SegmentTile,
    empty_keys,
    id_error,
    piece_bits,
    segment_tile,
    sort_keys,
    split_program,
    sum_pieces_kernel,
    sum_segments,
)
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.reach import set_reach
from tilewright.runtime.spec import Scalar, Spec


class Gradients(NamedTuple):
    """The columns that every kernel here starts from. A table's ids are sorted in blocks, and summed in shares."""

    first_block: Any
    first_program: Any
    first_position: Any
    first_id: Any
    table_rows: Any
    count: Any
    piece_bits: Any
    width: Any
    ids: Any
    id_stride: Any
    rows: Any
    row_stride: Any
    column_stride: Any


class Work(NamedTuple):
    """A program's segments, from `start` to `stop`, and its columns. `entry` is its table in the kernel's catalog."""

    entry: Any
    start: Any
    stop: Any
    columns: Any
    width: Any
    first_id: Any
    segments: Any
    order: Any
    rows: Any
    row_stride: Any
    column_stride: Any


@triton.jit(do_not_specialize=["limit"])
def number_ids_kernel(catalog, G: tl.constexpr, keys_ptr, padded, limit: tl.int64, BLOCK: tl.constexpr):
    """The last table's programs go on to the end of the keys, and fill those beyond its ids with `limit`."""
    entry, block = find_entry(catalog, G.first_block, tl.program_id(0))
    offs, count, rows = block * BLOCK + tl.arange(0, BLOCK), read(entry, G.count), read(entry, G.table_rows)
    ids = tl.load(read(entry, G.ids) + offs * read(entry, G.id_stride), offs < count, 0).to(tl.int64)
    inside = (ids >= 0) & (ids < rows)
    tl.device_assert(tl.min((inside | (offs >= count)).to(tl.int32)) == 1, "an id is out of range for its table")
    first_id, first = read(entry, G.first_id), read(entry, G.first_position)
    keys = tl.where(offs < count, first_id + tl.where(inside, ids, 0), limit)
    tl.store(keys_ptr + first + offs, keys, offs < tl.where(first_id + rows == limit, padded - first, count))


@triton.jit
def _segments_of(entry, G: tl.constexpr, found, pieces_ptr, widest):
    return Segments(found.ids, found.starts, found.distinct, pieces_ptr, widest, read(entry, G.piece_bits))


@triton.jit
def _rows_of(entry, G: tl.constexpr):
    """As if the gradients of the tables before this one lay before its own."""
    return read(entry, G.rows) - read(entry, G.first_position) * read(entry, G.row_stride)


@triton.jit
def sum_table_pieces_kernel(
    catalog, G: tl.constexpr, found, pieces_ptr, widest, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    window, _ = split_program(widest, BLOCK_COLUMNS)
    entry, _ = find_entry(catalog, G.first_position, window * WINDOW + (WINDOW - 1))
    strides = read(entry, G.row_stride), read(entry, G.column_stride)
    sum_pieces_kernel(
        _segments_of(entry, G, found, pieces_ptr, widest),
        Addends(found.order, _rows_of(entry, G), strides[0], strides[1], None, None),
        read(entry, G.width), found.numbers, BLOCK_ROWS, BLOCK_COLUMNS,
    )  # fmt: skip


@triton.jit
def find_work(job, G: tl.constexpr, TILE: tl.constexpr):
    SHARE: tl.constexpr = TILE.rows * TILE.steps
    COLUMNS: tl.constexpr = TILE.columns
    entry, part = find_entry(job.gradients, G.first_program, tl.program_id(0))
    width, first = read(entry, G.width), read(entry, G.first_position)
    blocks = math.cdiv(width, COLUMNS)
    start = tl.load(job.found.numbers + first) + part // blocks * SHARE
    stop = tl.minimum(start + SHARE, tl.load(job.found.numbers + first + read(entry, G.count)))
    return Work(
        entry, start, stop, part % blocks * COLUMNS + tl.arange(0, COLUMNS), width, read(entry, G.first_id),
        _segments_of(entry, G, job.found, job.pieces, job.widest), job.found.order, _rows_of(entry, G),
        read(entry, G.row_stride), read(entry, G.column_stride),
    )  # fmt: skip


@triton.jit
def sum_rows(work, first, columns, TILE: tl.constexpr):
    """For a tile of segments: their rows in the table, which of them exist, and the sums of their gradients."""
    addends = Addends(work.order, work.rows, work.row_stride, work.column_stride, None, None)
    ids, lengths, total = sum_segments(work.segments, addends, work.width, first, work.stop, columns, TILE.rows)
    return ids - work.first_id, lengths > 0, total


class Job(NamedTuple):
    """What `find_work` takes."""

    gradients: Catalog
    found: Any
    pieces: Spec
    widest: int


class _Sizes(NamedTuple):
    """Those that a plan is made for. The first two are rounded up."""

    ids: int
    programs: int
    tables: int
    widest: int
    are_narrow: bool
    dtype: torch.dtype


class Touched:
    """Each table has at least one id and one column. All ids have one dtype, and so have all gradients."""

    def __init__(self, ids: Sequence[Tensor], grads: Sequence[Tensor], table_rows: Sequence[int]) -> None:
        self._ids, self._table_rows, self.device = ids, table_rows, grads[0].device
        counts, widths = zip(*[each.shape for each in grads], strict=True)
        self.tile = tile = segment_tile(target_of(self.device), usual_width(widths))
        share = tile.rows * tile.steps
        programs = [
            cdiv(min(count, rows), share) * cdiv(width, tile.columns)
            for count, rows, width in zip(counts, table_rows, widths, strict=True)
        ]
        row_strides, column_strides = zip(*map(Tensor.stride, grads), strict=True)
        self._columns = columns = Gradients(
            starts_of([cdiv(count, ID_BLOCK) for count in counts]),
            starts_of(programs),
            starts_of(counts),
            starts_of(table_rows),
            table_rows,
            counts,
            list(map(piece_bits, counts)),
            Extents(widths),
            ids,
            Extents([each.stride(0) for each in ids]),
            grads,
            Extents(row_strides),
            Extents(column_strides),
        )
        bounds = rounded_up(columns.first_position[-1]), rounded_up(columns.first_program[-1])
        dtype = accumulator_dtype(grads[0].dtype)
        self._sizes = _Sizes(*bounds, len(ids), max(widths), columns.first_id[-1] < 2**31, dtype)
        self.tables, self.programs, self.has_wide_rows = len(ids), bounds[1], max(widths) > tile.columns

    def visit(self, kernels: tuple[Any, ...], groups: dict[str, Any], **constants: Any) -> None:
        """Launches each `kernel(job, G, TILE, **groups, **constants)`. It gets how to read each group of columns."""
        groups = {"G": self._columns, **groups}
        words, described = make_catalog(groups.values(), self.tables, self.device)
        named = (*zip(groups, described, strict=True), *constants.items())
        set_reach(id_words := words.detach(), self._ids)
        try:
            _visit(kernels, words, id_words, named, self._sizes, self._columns.first_id[-1], self.tile)
        except KernelAssertionError:
            pairs = zip(self._ids, self._table_rows, strict=True)
            raise next(id_error(ids, rows) for ids, rows in pairs if ((ids < 0) | (ids >= rows)).any()) from None


@planned
def _visit(
    plan: Plan,
    kernels: tuple[Any, ...],
    words: Spec,
    id_words: Spec,
    named: Any,
    sizes: _Sizes,
    limit: Scalar,
    tile: SegmentTile,
) -> None:
    """`id_words` is the same catalog, for a launch that reaches only the ids."""
    catalog, constants = Catalog(words, sizes.tables), dict(named)
    of_ids = constants["G"]._replace(width=None, rows=None, row_stride=None, column_stride=None)
    keys = empty_keys(plan, sizes.ids, sizes.are_narrow)
    plan.launch(
        number_ids_kernel, (cdiv(len(keys), ID_BLOCK) + sizes.tables - 1,),
        catalog=Catalog(id_words, sizes.tables), G=of_ids, keys_ptr=keys, padded=len(keys), limit=limit, BLOCK=ID_BLOCK,
        **ASSERTING,
    )  # fmt: skip
    found, windows = sort_keys(plan, keys, sizes.ids), sizes.ids // WINDOW.value
    pieces = plan.empty((max(windows, 1), sizes.widest), sizes.dtype)
    plan.launch(
        sum_table_pieces_kernel, (windows * cdiv(sizes.widest, tile.columns),),
        catalog=catalog, G=constants["G"], found=found, pieces_ptr=pieces, widest=sizes.widest,
        BLOCK_ROWS=tile.piece_rows, BLOCK_COLUMNS=tile.columns, num_warps=tile.num_warps,
    )  # fmt: skip
    job = Job(catalog, found, pieces, sizes.widest)
    for kernel in kernels:
        plan.launch(kernel, (sizes.programs,), job=job, TILE=tile, num_warps=tile.num_warps, **constants)
