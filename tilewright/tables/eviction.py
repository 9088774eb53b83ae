"""Removes the keys that are beyond a limit, from a whole table or from all the shards of one."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.tables.directory import COUNT, LAST_USED
from tilewright.tables.listing import Tier, joined
from tilewright.tables.moves import bytes_a_row, slabs_of
from tilewright.tables.settings import checked_integer, checked_size
from tilewright.tables.sharded.collectives import gather_rows
from tilewright.tables.sharded.notices import Purpose
from tilewright.tables.sharded.shard import Shard
from tilewright.tables.sharded.shared_errors import SharedError
from tilewright.tables.store import Store


@dataclass(frozen=True)
class Limits:
    steps_to_live: int | None = None
    min_norm: float | None = None
    max_keys: int | None = None

    def __post_init__(self) -> None:
        if self.steps_to_live is not None:
            checked_integer("steps_to_live", self.steps_to_live, 1)
        if self.min_norm is not None:
            checked_size("min_norm", self.min_norm)
        if self.max_keys is not None:
            checked_integer("max_keys", self.max_keys, 0)

    def over(self, defaults: Limits) -> Limits:
        return Limits(**vars(defaults) | {name: value for name, value in vars(self).items() if value is not None})


def evict(store: Store, shard: Shard | None, limits: Limits, aside: bool) -> Tensor:
    """Returns the keys that left, ascending."""
    if shard is None:
        return store.change(_evict, store, None, limits, aside)

    def on_all_ranks() -> Tensor:
        _refuse_pending(shard.on_any_rank(Purpose.EVICT, store.has_pending_gradient()))
        return shard.all_evicted(store.change(_evict, store, shard, limits, aside))

    return shard.exchange.converse(on_all_ranks)


def _evict(store: Store, shard: Shard | None, limits: Limits, aside: bool) -> Tensor:
    if shard is None:
        _refuse_pending(store.has_pending_gradient())
    tiers = store.tiers()
    in_use = [(tier, tier.directory.rows_in_use()) for tier in tiers]
    keys = joined(tiers, [tier.directory.keys[rows] for tier, rows in in_use])
    leaves = joined(tiers, [_idle_or_small(tier, rows, store.steps, limits) for tier, rows in in_use])
    if limits.max_keys is not None:
        usage = joined(tiers, [tier.directory.usage[rows] for tier, rows in in_use])
        leaves[~leaves] = _beyond_limit(keys[~leaves], usage[~leaves], limits.max_keys, shard)
    if limits.steps_to_live is not None:
        store.admission.forget(store.steps - limits.steps_to_live)
    keys = keys[leaves].sort().values
    if len(keys):
        flags = leaves.split([len(rows) for _, rows in in_use])
        store.remove([rows[own.to(rows.device)] for (_, rows), own in zip(in_use, flags, strict=True)], aside)
    return keys


def _refuse_pending(is_pending: bool) -> None:
    if is_pending:
        raise SharedError("Cannot evict while gradients are pending. Call the optimizer's step() or zero_grad()")


def _idle_or_small(tier: Tier, rows: Tensor, steps: int, limits: Limits) -> Tensor:
    """A flag for each of `rows`."""
    leaves = torch.zeros_like(rows, dtype=torch.bool)
    if limits.steps_to_live is not None:
        leaves |= tier.directory.usage[rows, LAST_USED] <= steps - limits.steps_to_live
    if limits.min_norm is not None:
        weight = tier.tensors["weight"]
        # By slabs, since torch first widens all that it is given.
        slabs = (weight[slab] for slab in slabs_of(len(weight), bytes_a_row(weight)))
        norms = torch.cat(
            [torch.linalg.vector_norm(each, dim=1, dtype=accumulator_dtype(each.dtype)) for each in slabs]
        )
        leaves |= norms[tier.positions(rows)] < limits.min_norm
    return leaves


def _beyond_limit(keys: Tensor, usage: Tensor, max_keys: int, shard: Shard | None) -> Tensor:
    """A flag for each of this rank's keys. The limit is that of the whole table."""
    if shard is None:
        return _least_used(keys, usage, max_keys)
    (all_keys, all_usage), amounts = gather_rows([keys, usage], shard.exchange.group)
    return _least_used(all_keys, all_usage, max_keys).split(amounts)[shard.exchange.rank]


def _least_used(keys: Tensor, usage: Tensor, max_keys: int) -> Tensor:
    """A flag for each key beyond the limit. Of equal counts the longest idle go first, then the smallest keys."""
    leaves = torch.zeros_like(keys, dtype=torch.bool)
    if len(keys) > max_keys:
        order = keys.argsort()
        for column in (LAST_USED, COUNT):
            order = order[usage[order, column].argsort(stable=True)]
        leaves[order[: len(keys) - max_keys]] = True
    return leaves
