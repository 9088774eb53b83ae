"""Launch lookups and their gradients. Ids may have any shape, and `padding` is the id that gets no gradient, or -1."""

from __future__ import annotations

import math
from typing import Any

import torch
import triton.language as tl

from tilewright.kernels.shared.segments.launcher import sum_rows_by_id
from tilewright.kernels.shared.sizes import cdiv, multiples_of_8
from tilewright.kernels.tables.embedding import kernels
from tilewright.kernels.tables.embedding.tiles import lookup_tile
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.launch import launch
from tilewright.runtime.pages import in_huge_pages

_NORMS = {2.0: "two", 1.0: "one", 0.0: "nonzero", math.inf: "largest", -math.inf: "smallest"}


def layout_of(table: torch.Tensor) -> tuple[int, ...]:
    return table.shape[1], *table.stride()


def row_options(table: torch.Tensor, tile: Any) -> dict[str, Any]:
    """The keywords of every kernel that reads rows by id."""
    return {
        "MULTIPLES_OF_8": multiples_of_8(target_of(table), *layout_of(table)),
        "BLOCK_ROWS": tile.rows,
        "BLOCK_COLUMNS": tile.columns,
        "num_warps": tile.warps,
        "debug": True,
        "sanitize_overflow": False,
    }


def shares_grid(items: int, share: int, width: int, columns: int) -> tuple[int]:
    """See `formulas.program_share`."""
    return (cdiv(items, share) * max(cdiv(width, columns), 1),)


def gather(
    table: torch.Tensor,
    ids: torch.Tensor,
    scales: torch.Tensor | None = None,
    winners: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
) -> torch.Tensor:
    """`table[ids]`, times `scales`, and zero where `winners[ids]` is not `positions`. Those three are contiguous."""
    rows, width = table.shape
    out = in_huge_pages(table.new_empty((*ids.shape, width)))
    tile, count = lookup_tile(target_of(table), width), ids.numel()
    arguments = table, ids.contiguous(), scales, winners, positions, out, count, rows, layout_of(table)
    launch(
        kernels.gather_rows, shares_grid(count, tile.rows, width, tile.columns), *arguments, **row_options(table, tile)
    )
    return out


def row_dots(
    table: torch.Tensor, ids: torch.Tensor, other: torch.Tensor, partners: torch.Tensor, padding: int
) -> torch.Tensor:
    """The dot product of `table[ids]` and `other[partners]`. It is zero for padding, and for a partner of -1."""
    out, target, count = table.new_empty(ids.shape), target_of(table), ids.numel()
    tile = lookup_tile(target, table.shape[1])
    tensors = table, ids.contiguous(), other, partners, out
    numbers = (
        count,
        table.shape[0],
        padding,
        layout_of(table),
        layout_of(other),
        multiples_of_8(target, *layout_of(other)),
    )
    launch(kernels.row_dots, (cdiv(count, tile.rows),), *tensors, *numbers, **row_options(table, tile))
    return out


def renormalize(table: torch.Tensor, ids: torch.Tensor, max_norm: float, power: float) -> None:
    norm, count = _NORMS.get(power, "power"), ids.numel()
    tile = lookup_tile(target_of(table), table.shape[1])
    # A power is the exponential of a logarithm, which loses digits.
    wide = tl.float64 if norm == "power" or table.dtype == torch.float64 else tl.float32
    in_order = ids.reshape(-1).sort().values.contiguous()
    arguments = table, in_order, count, table.shape[0], layout_of(table), max_norm, power, norm, wide
    launch(kernels.renormalize_rows, (cdiv(count, tile.rows),), *arguments, **row_options(table, tile))


def sparse_table(ids: torch.Tensor, values: torch.Tensor, rows: int) -> torch.Tensor:
    """It copies `ids` and keeps `values`. So will `.grad`, which optimizers change in place."""
    indices = ids.unsqueeze(0).to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    return torch.sparse_coo_tensor(indices, values, (rows, values.shape[1]), check_invariants=False)


def lookup_gradient(
    grad: torch.Tensor, ids: torch.Tensor, rows: int, padding: int, by_frequency: bool, sparse: bool
) -> torch.Tensor:
    ids, shape = ids.reshape(-1), (ids.numel(), grad.shape[-1])
    if not sparse:
        return sum_rows_by_id(ids, grad.reshape(shape), rows, skipped_id=padding, average=by_frequency)
    if padding >= 0:
        kept = (ids != padding).nonzero().squeeze(1)
        return sparse_table(ids.index_select(0, kept), gather(grad.reshape(shape), kept), rows)
    values = grad.new_empty(shape)
    values.view(grad.shape).copy_(grad)
    return sparse_table(ids, values, rows)
