"""Look up the rows of a table, and limit their norms. Gradients are summed by shared/segments.py."""

from collections.abc import Iterator
from math import inf

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared.gather import (
    gather_into,
    load_ids,
    load_rows,
    lookup_tile,
    row_layout,
    row_options,
    store_rows,
)
from tilewright.kernels.shared.math import divide, maximum, sqrt
from tilewright.kernels.tiling.sizes import cdiv
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec, Varying

_NORMS = {2.0: "two", 1.0: "one", 0.0: "nonzero", inf: "largest", -inf: "smallest"}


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
def renormalize_kernel(
    table_ptr, table_rows: tl.int64, layout, sorted_ids_ptr, count: tl.int64, max_norm: tl.float64, power: tl.float64,
    NORM: tl.constexpr, FLOAT: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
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


@planned
def lookup(plan: Plan, table: Varying, ids: Varying) -> Iterator[Spec]:
    yield (out := plan.empty((*ids.shape, table.shape[1]), table.dtype))
    gather_into(plan, table, ids, out)


@planned
def renormalize_rows(plan: Plan, table: Varying, ids: Varying, max_norm: Scalar, power: float) -> None:
    """`ids` is 1-D."""
    in_order, order = plan.empty(ids.shape, ids.dtype), plan.empty(ids.shape, torch.int64)
    plan.glue(lambda ids, *out: torch.sort(ids, out=out), ids, in_order, order)
    norm, tile = _NORMS.get(power, "power"), lookup_tile(plan.target, table.shape[1])
    # A power is the exponential of a logarithm, which loses digits.
    wide = tl.float64 if norm == "power" or table.dtype == torch.float64 else tl.float32
    plan.launch(
        renormalize_kernel, (cdiv(len(ids), tile.rows),), **row_options(plan.target, table, tile),
        sorted_ids_ptr=in_order, count=ids.exact_numel(), max_norm=max_norm, power=power, NORM=norm, FLOAT=wide,
    )  # fmt: skip
