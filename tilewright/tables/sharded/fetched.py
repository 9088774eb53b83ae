"""Rows that were fetched from other ranks. Their gradient does not flow to this rank's weight, but to their owners."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.shared.catalog import sizes_of, starts_of
from tilewright.kernels.tables.rows import sums_of_rows
from tilewright.runtime.torch_private import will_engine_execute_node
from tilewright.tables.directory import RESERVED_ROWS
from tilewright.tables.gradients import refuse_after_removal
from tilewright.tables.grouping import repeated
from tilewright.tables.protection import unprotected
from tilewright.tables.sharded.delivery import Parcel
from tilewright.tables.sharded.shard import Shard


class Fetched(NamedTuple):
    """`values` is a small table: the reserved rows, then one for each of `keys`. `rows` has each given key's row in it.

    `removals` is what the store counted at the lookup.
    """

    rows: Tensor
    values: Tensor
    keys: Tensor
    removals: int
    # No rank can find these rows again by itself, so `RecentLookups` must always keep them.
    has_unknown: bool = True


def with_gradients(shards: Sequence[Shard], fetched: Sequence[Fetched]) -> list[Tensor]:
    """The small tables, which must get sparse gradients."""
    tables = [each.values for each in fetched]
    with unprotected():
        trained = [number for number, shard in enumerate(shards) if shard.store.weight.requires_grad]
    if trained and torch.is_grad_enabled():
        chosen = [(shards[number], fetched[number]) for number in trained]
        results = _FetchedRows.apply(chosen, *[shard.store.weight for shard, _ in chosen])
        for number, result in zip(trained, results, strict=True):
            tables[number] = result
    return tables


class _Arrived(NamedTuple):
    table: int
    keys: Tensor
    rows: Tensor
    values: Tensor


class _FetchedRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, chosen: list[tuple[Shard, Fetched]], *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.lookups = [(shard, each.keys, each.removals) for shard, each in chosen]
        ctx.set_materialize_grads(False)
        return tuple(each.values.detach() for _, each in chosen)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[None, ...]:
        by_dtype: dict[torch.dtype, list[_Arrived]] = {}
        for (shard, keys, removals), (accumulator, _), grad in zip(ctx.lookups, ctx.next_functions, grads, strict=True):
            if grad is not None:
                refuse_after_removal(shard.store, removals)
                _refuse_returned_gradient(accumulator)
                arrived = _Arrived(shard.number, keys, grad._indices()[0], grad._values())
                by_dtype.setdefault(grad.dtype, []).append(arrived)
        # Last first, as separate lookups would post them.
        if parcels := [parcel for arrivals in by_dtype.values() for parcel in _parcels(arrivals[::-1])]:
            ctx.lookups[0][0].exchange.post(parcels)
        return (None,) * (len(grads) + 1)


def _parcels(arrivals: Sequence[_Arrived]) -> Iterator[Parcel]:
    tables, keys, rows, values = zip(*arrivals, strict=True)
    all_rows, counts, key_starts = torch.cat(rows), list(map(len, rows)), starts_of(map(len, keys))
    first_keys, first_rows = repeated(
        list(zip(key_starts, starts_of(counts), strict=False))[:-1], counts, all_rows
    ).unbind(1)
    kept = (all_rows >= RESERVED_ROWS).nonzero().view(-1)
    which = (all_rows + first_keys - RESERVED_ROWS)[kept]
    # A sum in 16 bits would round or overflow, so those rows are left for the optimizer to add.
    if values[0].itemsize == 2:
        picks, matrices = kept - first_rows[kept], [each.contiguous() for each in values]
        ends = torch.searchsorted(kept, kept.new_tensor(starts_of(counts)))
    else:
        shapes = [(RESERVED_ROWS + len(each), like.shape[1]) for each, like in zip(keys, values, strict=True)]
        matrices = sums_of_rows(shapes, values[0].dtype, rows, values)
        row_of_key = all_rows.new_zeros(key_starts[-1]).index_put_([which], all_rows[kept])
        picks = row_of_key[which := row_of_key.nonzero().view(-1)]
        ends = torch.searchsorted(which, which.new_tensor(key_starts))
    sizes = sizes_of(ends.tolist())
    return map(Parcel, tables, torch.cat(keys)[which].split_with_sizes(sizes), matrices, picks.split_with_sizes(sizes))


def _refuse_returned_gradient(accumulator: Any) -> None:
    try:
        # Torch refuses this question about a leaf whose gradient `torch.autograd.grad` is to return.
        will_engine_execute_node(accumulator)
    except RuntimeError:
        raise RuntimeError("torch.autograd.grad cannot give a sharded table's gradient. Use backward()") from None
