"""Launch reductions of bags and their gradients. `padding` is the id to skip, or -1."""

from __future__ import annotations

from typing import NamedTuple

import torch

from tilewright.kernels.shared import gather as gathering
from tilewright.kernels.shared.gather import layout_of, row_options, shares_grid
from tilewright.kernels.shared.segments import sum_rows_by_id
from tilewright.kernels.shared.sizes import accumulator_dtype, cdiv
from tilewright.kernels.tables.embedding.launcher import lookup_gradient, sparse_table
from tilewright.kernels.tables.embedding_bag import kernels
from tilewright.kernels.tables.embedding_bag.tiles import BagTile, bag_tile
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.executor import planned
from tilewright.runtime.launch import launch
from tilewright.runtime.pages import in_huge_pages

gather, row_dots_into = planned(gathering.gather), planned(gathering.row_dots_into)
CHUNK = 256
_LOCATE_BLOCK = 128
# In elements. The CPU compiler prefetches a tile's rows only if they are as wide as its vectors.
_SHORTEST_LINE = 16
_LINE_BYTES = 64
_MOST_LINES = 8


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


def empty_outputs(table: torch.Tensor, bags: Bags, mode: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The result, the position that gave each maximum, and each bag's count of ids other than padding."""
    number, width = bags.number, table.shape[1]
    return (
        in_huge_pages(table.new_empty((number, width))),
        in_huge_pages(table.new_empty((number if mode == "max" else 0, width), dtype=torch.int32)),
        table.new_empty(number, dtype=torch.int64),
    )


def _prefetch(table: torch.Tensor, tile: BagTile) -> tuple[int, int, int] | None:
    """For `formulas.prefetch_later_row`."""
    line = max(_SHORTEST_LINE, _LINE_BYTES // table.itemsize)
    lines = min(max(2, tile.columns // line), _MOST_LINES)
    has_room = table.stride(1) == 1 and table.stride(0) >= table.shape[1] and table.numel() >= lines * line
    return (tile.ahead, lines, line) if tile.ahead and has_room else None


def _may_fill_a_chunk(bags: Bags, starts: torch.Tensor) -> bool:
    """A CPU can read the offsets for less than a launch costs. A GPU would have to wait for them."""
    if bags.number == 0 or bags.ids.shape[-1] < CHUNK:
        return False
    if not target_of(starts).is_cpu:
        return True
    last_length = bags.ids.numel() - int(starts[-1])
    return last_length >= CHUNK or (len(starts) > 1 and int(starts.diff().max()) >= CHUNK)


def reduce_bags(
    table: torch.Tensor, bags: Bags, sample_weights: torch.Tensor | None, mode: str, padding: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    outputs = empty_outputs(table, bags, mode)
    (rows, width), count, number, starts = table.shape, bags.ids.numel(), bags.number, bags.starts()
    chunks = count // CHUNK if _may_fill_a_chunk(bags, starts) else 0
    chunk_results = (
        table.new_empty((chunks, width), dtype=accumulator_dtype(table.dtype)),
        table.new_empty((chunks, width), dtype=torch.int32) if mode == "max" else None,
        table.new_empty((chunks, 2), dtype=torch.int32),
    )
    sample_weights = None if sample_weights is None else sample_weights.contiguous()
    tensors = table, bags.ids.contiguous(), starts, sample_weights, chunk_results
    numbers = count, rows, padding, starts.shape[0], number, layout_of(table)
    tile = bag_tile(target_of(table), width)
    options = row_options(target_of(table), table, tile) | {"PREFETCH": _prefetch(table, tile)}
    del options["table_ptr"], options["table_rows"], options["layout"]
    if chunks:
        grid = shares_grid(chunks, 1, width, tile.columns)
        launch(kernels.reduce_chunks, grid, *tensors, *numbers, "max" if mode == "max" else "sum", CHUNK, **options)
    grid = shares_grid(number, tile.steps, width, tile.columns)
    launch(kernels.reduce_bags, grid, *tensors, *outputs, *numbers, mode, CHUNK, tile.steps, **options)
    return outputs


def _locate(
    bags: Bags, sizes: torch.Tensor | None = None, dtype: torch.dtype | None = None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The bag of each id, or -1 if it is in none. With the bags' `sizes`, also its share of the mean, in `dtype`."""
    if bags.offsets is None and sizes is None:
        numbers = torch.arange(bags.number, device=bags.ids.device)
        return numbers.unsqueeze(1).expand(bags.ids.shape).contiguous().view(-1), None
    count, starts = bags.ids.numel(), bags.starts()
    owners = starts.new_empty(count)
    shares = None if sizes is None else starts.new_empty(count, dtype=dtype)
    arguments = starts, sizes, owners, shares, count, starts.shape[0], bags.number, _LOCATE_BLOCK
    launch(kernels.locate_bags, (cdiv(count, _LOCATE_BLOCK),), *arguments)
    return owners, shares


def sample_weight_gradient(grad: torch.Tensor, table: torch.Tensor, bags: Bags, padding: int) -> torch.Tensor:
    row_dots_into(table, bags.ids, grad, _locate(bags)[0], out := table.new_empty(bags.ids.shape), padding)
    return out


def table_gradient(
    grad: torch.Tensor,
    bags: Bags,
    sample_weights: torch.Tensor | None,
    winners: torch.Tensor,
    sizes: torch.Tensor,
    rows: int,
    mode: str,
    padding: int,
    by_frequency: bool,
    sparse: bool,
) -> torch.Tensor:
    ids, wide = bags.ids.reshape(-1), accumulator_dtype(grad.dtype)
    if bags.number == 0:
        return lookup_gradient(grad, ids[:0], rows, -1, False, sparse)
    owners, scales = _locate(bags, sizes if mode == "mean" else None, wide)
    if sample_weights is not None:
        scales = sample_weights.to(wide).contiguous().view(-1)
    if bags.closed:
        ids = ids.masked_fill(owners < 0, padding)
    if not sparse and mode != "max":
        return sum_rows_by_id(ids, grad, rows, skipped_id=padding, sources=owners, scales=scales, average=by_frequency)

    if sparse and (padding >= 0 or bags.closed):
        positions = (ids != padding).nonzero().squeeze(1)
        ids, owners = ids.index_select(0, positions), owners.index_select(0, positions)
        scales = None if scales is None else scales.index_select(0, positions)
    elif mode == "max":
        positions = torch.arange(len(ids), device=ids.device)
        owners = owners.clamp(min=0)
    values = gather(grad, owners, None, winners, positions) if mode == "max" else gather(grad, owners, scales)
    return sparse_table(ids, values, rows) if sparse else sum_rows_by_id(ids, values, rows, skipped_id=padding)
