"""Launch lookups. Ids may have any shape, and `padding` is the id to skip, or -1."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.kernels.embedding import bag_kernels, kernels
from tilewright.kernels.embedding.tiles import LookupTile, bag_tile, lookup_tile
from tilewright.kernels.sizes import accumulator_dtype, cdiv, eights
from tilewright.runtime.launch import launch
from tilewright.runtime.targets import target_of

CHUNK = 256
_LOCATE_BLOCK = 128
_NORMS = {2.0: "two", 1.0: "one", 0.0: "nonzero", math.inf: "largest", -math.inf: "smallest"}


class Bags(NamedTuple):
    """The rows of 2D `ids`, or the runs of 1D ones that start at `offsets`. If `closed`, the last offset is an end."""

    ids: torch.Tensor
    offsets: torch.Tensor | None
    closed: bool

    @property
    def number(self) -> int:
        return self.ids.shape[0] if self.offsets is None else self.offsets.shape[0] - self.closed

    def starts(self) -> torch.Tensor:
        if self.offsets is not None:
            return self.offsets.long().contiguous()
        return torch.arange(self.number, device=self.ids.device).mul_(self.ids.shape[1])


def _layout(table: torch.Tensor) -> tuple[int, ...]:
    return table.shape[1], *table.stride()


def _options(table: torch.Tensor, tile: LookupTile) -> dict[str, Any]:
    return {
        "EIGHTS": eights(target_of(table), *_layout(table)),
        "BLOCK_ROWS": tile.rows,
        "BLOCK_COLUMNS": tile.columns,
        "num_warps": tile.warps,
        "debug": True,
        "sanitize_overflow": False,
    }


def _grid(rows: int, width: int, tile: LookupTile) -> tuple[int]:
    return (cdiv(rows, tile.rows) * max(cdiv(width, tile.columns), 1),)


def gather(
    table: torch.Tensor,
    ids: torch.Tensor,
    scales: torch.Tensor | None = None,
    winners: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
) -> torch.Tensor:
    """`table[ids]`, times `scales`, and zero where `winners[ids]` is not `positions`. Those three are contiguous."""
    rows, width = table.shape
    out = table.new_empty((*ids.shape, width))
    tile, count = lookup_tile(target_of(table), width), ids.numel()
    arguments = table, ids.contiguous(), scales, winners, positions, out, count, rows, _layout(table)
    launch(kernels.gather_rows, _grid(count, width, tile), *arguments, **_options(table, tile))
    return out


def empty_bag_outputs(table: torch.Tensor, bags: Bags, mode: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The result, the position that gave each maximum, and each bag's count of ids other than padding."""
    number, width = bags.number, table.shape[1]
    return (
        table.new_empty((number, width)),
        table.new_empty((number if mode == "max" else 0, width), dtype=torch.int32),
        table.new_empty(number, dtype=torch.int64),
    )


def reduce_bags(
    table: torch.Tensor, bags: Bags, sample_weights: torch.Tensor | None, mode: str, padding: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    outputs = empty_bag_outputs(table, bags, mode)
    (rows, width), count, number, starts = table.shape, bags.ids.numel(), bags.number, bags.starts()
    longest = bags.ids.shape[-1] if number else 0
    chunks = count // CHUNK if longest >= CHUNK else 0
    tensors = (
        table,
        bags.ids.contiguous(),
        starts,
        None if sample_weights is None else sample_weights.contiguous(),
        table.new_empty((chunks, width), dtype=accumulator_dtype(table.dtype)),
        table.new_empty((chunks, width), dtype=torch.int32) if mode == "max" else None,
        table.new_empty((chunks, 2), dtype=torch.int64),
    )
    numbers = count, rows, padding, starts.shape[0], number, _layout(table)
    tile = bag_tile(target_of(table), width)
    options = _options(table, tile)
    if chunks:
        chunk_mode = "max" if mode == "max" else "sum"
        launch(bag_kernels.reduce_chunks, _grid(chunks, width, tile), *tensors, *numbers, chunk_mode, CHUNK, **options)
    launch(bag_kernels.reduce_bags, _grid(number, width, tile), *tensors, *outputs, *numbers, mode, CHUNK, **options)
    return outputs


def locate(
    bags: Bags, sizes: torch.Tensor | None = None, dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The bag of each id, or -1 if it is in none. With the bags' `sizes`, also its share of the mean, in `dtype`."""
    count, starts = bags.ids.numel(), bags.starts()
    owners = starts.new_empty(count)
    shares = None if sizes is None else starts.new_empty(count, dtype=dtype)
    arguments = starts, sizes, owners, shares, count, starts.shape[0], bags.number, _LOCATE_BLOCK
    launch(bag_kernels.locate_bags, (cdiv(count, _LOCATE_BLOCK),), *arguments)
    return owners, shares


def sample_weight_gradient(grad: torch.Tensor, table: torch.Tensor, bags: Bags, padding: int) -> torch.Tensor:
    out = table.new_empty(bags.ids.shape)
    target, count = target_of(table), out.numel()
    tile = bag_tile(target, table.shape[1])
    launch(
        kernels.sample_weight_gradient,
        (cdiv(count, tile.rows),),
        table,
        bags.ids.contiguous(),
        grad,
        locate(bags)[0],
        out,
        count,
        table.shape[0],
        padding,
        _layout(table),
        _layout(grad),
        GRAD_EIGHTS=eights(target, *_layout(grad)),
        **_options(table, tile),
    )
    return out


def renormalize(table: torch.Tensor, ids: torch.Tensor, max_norm: float, power: float) -> None:
    norm, count = _NORMS.get(power, "power"), ids.numel()
    tile = bag_tile(target_of(table), table.shape[1])
    # A power is the exponential of a logarithm, which loses digits.
    wide = tl.float64 if norm == "power" or table.dtype == torch.float64 else tl.float32
    arguments = (
        table,
        ids.reshape(-1).sort().values.contiguous(),
        count,
        table.shape[0],
        _layout(table),
        max_norm,
        power,
    )
    launch(kernels.renormalize_rows, (cdiv(count, tile.rows),), *arguments, norm, wide, **_options(table, tile))
