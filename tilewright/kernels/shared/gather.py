"""Read the rows of a table by id. Offsets are always 64-bit, which costs one product a row."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.sizes import cdiv, multiples_of_8, power_of_two
from tilewright.kernels.tiling.space import plane, powers
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec, Varying
from tilewright.runtime.targets import Target


class RowLayout(NamedTuple):
    width: int
    row_stride: int
    column_stride: int


@triton.jit
def program_share(width, SHARE: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """The first of this program's SHARE items, and its first column. Ids are checked even if there is no column."""
    across = tl.maximum(math.cdiv(width, BLOCK_COLUMNS), 1)
    program = tl.program_id(0)
    return (program // across).to(tl.int64) * SHARE, (program % across).to(tl.int64) * BLOCK_COLUMNS


@triton.jit
def row_layout(layout, MULTIPLES_OF_8: tl.constexpr):
    """The same layout, in which a GPU's compiler can see the multiples of 8."""
    if MULTIPLES_OF_8 is not None:
        width, row_stride, column_stride = math.assume_multiples_of_8(layout, MULTIPLES_OF_8, 0)
        layout = RowLayout(width, row_stride, column_stride)
    return layout


@triton.jit
def load_rows(table_ptr, layout, rows, wanted, columns):
    pointers = table_ptr + rows[:, None] * layout.row_stride + columns[None, :] * layout.column_stride
    return tl.load(pointers, wanted[:, None] & (columns < layout.width)[None, :], 0)


@triton.jit
def store_rows(table_ptr, layout, rows, wanted, columns, values):
    pointers = table_ptr + rows[:, None] * layout.row_stride + columns[None, :] * layout.column_stride
    tl.store(pointers, values, wanted[:, None] & (columns < layout.width)[None, :])


@triton.jit
def load_ids(ids_ptr, positions, present, table_rows):
    """The ids, and which of them name a row."""
    ids = tl.load(ids_ptr + positions, present, 0).to(tl.int64)
    found = present & (ids.to(tl.uint64) < tl.cast(table_rows, tl.uint64))
    tl.device_assert(found == present, "an index is out of range for the rows that it names")
    return tl.where(found, ids, 0), found


@triton.jit(do_not_specialize=["count", "table_rows"])
def gather_rows_kernel(
    table_ptr,
    ids_ptr,
    scales_ptr,
    argmax_ptr,
    positions_ptr,
    out_ptr,
    count: tl.int64,
    table_rows: tl.int64,
    layout,
    MULTIPLES_OF_8: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    layout = row_layout(layout, MULTIPLES_OF_8)
    packed = RowLayout(layout.width, layout.width, 1)
    row, column = program_share(layout.width, BLOCK_ROWS, BLOCK_COLUMNS)
    rows, columns = row + tl.arange(0, BLOCK_ROWS), column + tl.arange(0, BLOCK_COLUMNS)
    present = rows < count
    ids, found = load_ids(ids_ptr, rows, present, table_rows)
    values = load_rows(table_ptr, layout, ids, found, columns)
    if scales_ptr is not None:
        values = math.widen(values) * tl.load(scales_ptr + rows, present, 0)[:, None]
    if argmax_ptr is not None:
        positions = tl.load(positions_ptr + rows, present, 0).to(tl.int32)
        values = tl.where(load_rows(argmax_ptr, packed, ids, found, columns) == positions[:, None], values, 0)
    store_rows(out_ptr, packed, rows, present, columns, values)


@triton.jit(do_not_specialize=["count", "table_rows", "padding"])
def row_dots_kernel(
    table_ptr,
    ids_ptr,
    other_ptr,
    partners_ptr,
    out_ptr,
    count,
    table_rows,
    padding,
    layout,
    other_layout,
    OTHER_MULTIPLES_OF_8: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    layout, other_layout = row_layout(layout, MULTIPLES_OF_8), row_layout(other_layout, OTHER_MULTIPLES_OF_8)
    positions = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    partners = tl.load(partners_ptr + positions, positions < count, -1)
    ids, found = load_ids(ids_ptr, positions, partners >= 0, table_rows)
    found &= ids != padding
    total = math.widen(tl.zeros([BLOCK_ROWS], table_ptr.dtype.element_ty))
    for start in range(0, layout.width, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(tl.int64)
        other = math.widen(load_rows(other_ptr, other_layout, partners, found, columns))
        total += tl.sum(math.widen(load_rows(table_ptr, layout, ids, found, columns)) * other, 1)
    tl.store(out_ptr + positions, total, positions < count)


class LookupTile(NamedTuple):
    rows: int
    columns: int
    warps: int


@tunable(plane({"rows": powers(1, 256), "columns": powers(4, 1024)}, warps="warps"))
def lookup_tile(target: Target, width: int) -> LookupTile:
    """Each row of a tile lies somewhere else in the table, so all of them are fetched at once."""
    if target.is_cpu:
        columns = power_of_two(width, 8, 256)
        return LookupTile(min(64, 4096 // columns), columns, 1)
    columns = power_of_two(width, 8, 512)
    return LookupTile(2048 // columns, columns, 4)


def layout_of(table: Spec) -> RowLayout:
    return RowLayout(table.shape[1], *table.stride())


def row_options(target: Target, table: Spec, tile: Any) -> dict[str, Any]:
    """The keywords of every kernel that reads rows by id."""
    layout = layout_of(table)
    return {
        "table_ptr": table,
        "table_rows": table.exact_len(),
        "layout": layout,
        "MULTIPLES_OF_8": multiples_of_8(target, *layout),
        "BLOCK_ROWS": tile.rows,
        "BLOCK_COLUMNS": tile.columns,
        "num_warps": tile.warps,
        "debug": True,
        "sanitize_overflow": False,
    }


def shares_grid(items: int, share: int, width: int, columns: int) -> tuple[int]:
    """See `program_share`."""
    return (cdiv(items, share) * max(cdiv(width, columns), 1),)


def gather_into(
    plan: Plan,
    table: Spec,
    ids: Spec,
    out: Spec,
    scales: Spec | None = None,
    argmax: Spec | None = None,
    positions: Spec | None = None,
) -> None:
    """out = table[ids] * scales, and zero where `argmax[ids]` is not `positions`. The last four are contiguous."""
    count, width = ids.numel(), table.shape[1]
    tile = lookup_tile(plan.target, width)
    plan.launch(
        gather_rows_kernel,
        shares_grid(count, tile.rows, width, tile.columns),
        ids_ptr=plan.contiguous(ids),
        scales_ptr=scales,
        argmax_ptr=argmax,
        positions_ptr=positions,
        out_ptr=out,
        count=ids.exact_numel(),
        **row_options(plan.target, table, tile),
    )


def gather(plan: Plan, table: Varying, ids: Varying, scales: Varying | None = None, *maxima: Spec) -> Spec:
    """`gather_into` a new tensor."""
    gather_into(plan, table, ids, out := plan.empty((*ids.shape, table.shape[1]), table.dtype), scales, *maxima)
    return out


def row_dots_into(plan: Plan, table: Spec, ids: Spec, other: Spec, partners: Spec, out: Spec, padding: int) -> None:
    """The dot product of `table[ids]` and `other[partners]`. It is zero for padding, and for a partner of -1."""
    tile, other_layout = lookup_tile(plan.target, table.shape[1]), layout_of(other)
    plan.launch(
        row_dots_kernel,
        (cdiv(ids.numel(), tile.rows),),
        ids_ptr=plan.contiguous(ids),
        other_ptr=other,
        partners_ptr=partners,
        out_ptr=out,
        count=ids.numel(),
        padding=padding,
        other_layout=other_layout,
        OTHER_MULTIPLES_OF_8=multiples_of_8(plan.target, *other_layout),
        **row_options(plan.target, table, tile),
    )
