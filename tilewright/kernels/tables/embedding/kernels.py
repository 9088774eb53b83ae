"""Kernels that take one row of a table for each id."""

import triton
import triton.language as tl

from tilewright.kernels.shared.gather import load_ids, load_rows, row_layout, store_rows
from tilewright.kernels.shared.math import divide, maximum, sqrt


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
    for start in range(0, layout.width, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(tl.int64)
        size = tl.abs(load_rows(table_ptr, layout, ids, found, columns).to(FLOAT))
        norm = _add_to_norm(norm, size, (columns < layout.width)[None, :], power, NORM)
    if NORM == "two":
        norm = sqrt(norm)
    elif NORM == "power":
        norm = tl.exp(tl.log(norm) / power)
    too_long = found & (norm > max_norm)
    scales = divide(tl.zeros_like(norm) + max_norm, norm + 1e-7)
    for start in range(0, layout.width, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(tl.int64)
        values = load_rows(table_ptr, layout, ids, too_long, columns).to(FLOAT)
        store_rows(table_ptr, layout, ids, too_long, columns, values * scales[:, None])
