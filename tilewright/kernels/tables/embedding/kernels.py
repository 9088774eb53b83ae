"""Kernels that take one row of a table for each id."""

import triton
import triton.language as tl

from tilewright.kernels.shared.math import divide, maximum, sqrt, widen
from tilewright.kernels.tables.embedding.formulas import load_ids, load_rows, program_share, row_layout, store_rows


@triton.jit(do_not_specialize=["count", "table_rows"])
def gather_rows(
    table_ptr,
    ids_ptr,
    scales_ptr,
    winners_ptr,
    positions_ptr,
    out_ptr,
    count,
    table_rows,
    layout,
    MULTIPLES_OF_8: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """out[i] = scales[i] * table[ids[i]], and zero in the columns where winners[ids[i]] is not positions[i]."""
    layout = row_layout(layout, MULTIPLES_OF_8)
    packed = layout[0], layout[0], 1
    row, column = program_share(layout[0], BLOCK_ROWS, BLOCK_COLUMNS)
    rows, columns = row + tl.arange(0, BLOCK_ROWS), column + tl.arange(0, BLOCK_COLUMNS)
    present = rows < count
    ids, found = load_ids(ids_ptr, rows, present, table_rows)
    values = load_rows(table_ptr, layout, ids, found, columns)
    if scales_ptr is not None:
        values = widen(values) * tl.load(scales_ptr + rows, present, 0)[:, None]
    if winners_ptr is not None:
        positions = tl.load(positions_ptr + rows, present, 0).to(tl.int32)
        values = tl.where(load_rows(winners_ptr, packed, ids, found, columns) == positions[:, None], values, 0)
    store_rows(out_ptr, packed, rows, present, columns, values)


@triton.jit(do_not_specialize=["count", "table_rows", "padding"])
def row_dots(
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
    OTHER_EIGHTS: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """The dot product of each id's row and its partner's in another table."""
    layout, other_layout = row_layout(layout, MULTIPLES_OF_8), row_layout(other_layout, OTHER_EIGHTS)
    positions = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    partners = tl.load(partners_ptr + positions, positions < count, -1)
    ids, found = load_ids(ids_ptr, positions, partners >= 0, table_rows)
    found &= ids != padding
    total = widen(tl.zeros([BLOCK_ROWS], table_ptr.dtype.element_ty))
    for start in range(0, layout[0], BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(tl.int64)
        other = widen(load_rows(other_ptr, other_layout, partners, found, columns))
        total += tl.sum(widen(load_rows(table_ptr, layout, ids, found, columns)) * other, 1)
    tl.store(out_ptr + positions, total, positions < count)


@triton.jit
def _add_to_norm(total, size, is_column, power, NORM: tl.constexpr):
    if NORM == "two":
        total += tl.sum(size * size, 1)
    elif NORM == "largest":
        total = maximum(total, tl.reduce(size, 1, maximum))
    elif NORM == "smallest":
        total = -maximum(-total, tl.reduce(tl.where(is_column, -size, float("-inf")), 1, maximum))
    elif NORM == "nonzero":
        total += tl.sum((size != 0).to(total.dtype), 1)
    elif NORM == "one":
        total += tl.sum(size, 1)
    else:
        total += tl.sum(tl.where(is_column, tl.exp(power * tl.log(size)), 0), 1)
    return total


@triton.jit(do_not_specialize=["count", "table_rows"])
def renormalize_rows(
    table_ptr,
    sorted_ids_ptr,
    count,
    table_rows,
    layout,
    max_norm: tl.float64,
    power: tl.float64,
    NORM: tl.constexpr,
    FLOAT: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """Shrink each named row to `max_norm`. The first of a run of equal ids owns the row."""
    layout = row_layout(layout, MULTIPLES_OF_8)
    max_norm, power = tl.full([], max_norm, FLOAT), tl.full([], power, FLOAT)
    positions = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    ids, found = load_ids(sorted_ids_ptr, positions, positions < count, table_rows)
    found &= ids != tl.load(sorted_ids_ptr + positions - 1, found & (positions > 0), -1)
    norm = tl.full([BLOCK_ROWS], float("inf") if NORM == "smallest" else 0, FLOAT)
    for start in range(0, layout[0], BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(tl.int64)
        size = tl.abs(load_rows(table_ptr, layout, ids, found, columns).to(FLOAT))
        norm = _add_to_norm(norm, size, (columns < layout[0])[None, :], power, NORM)
    if NORM == "two":
        norm = sqrt(norm)
    elif NORM == "power":
        norm = tl.exp(tl.log(norm) / power)
    too_long = found & (norm > max_norm)
    scales = divide(tl.zeros_like(norm) + max_norm, norm + 1e-7)
    for start in range(0, layout[0], BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(tl.int64)
        values = load_rows(table_ptr, layout, ids, too_long, columns).to(FLOAT)
        store_rows(table_ptr, layout, ids, too_long, columns, values * scales[:, None])
