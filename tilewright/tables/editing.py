"""Inserts and evicts keys, in a whole table or in all the shards of one."""

from __future__ import annotations

from torch import Tensor

from tilewright.tables.eviction import Limits, idle_or_small, least_used
from tilewright.tables.exchange import Purpose, SharedError
from tilewright.tables.shard import Shard
from tilewright.tables.store import Store


def insert(store: Store, shard: Shard | None, keys: Tensor, values: Tensor, aside: bool) -> None:
    if shard is not None:
        keys, values = shard.exchange.converse(shard.route, keys, values)
    store.change(store.insert, keys, values, aside)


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
    directory, rows = store.directory, store.directory.rows_in_use()
    leaves = idle_or_small(directory, store.rows, rows, store.steps, limits)
    if limits.max_keys is not None:
        choose, kept = least_used if shard is None else shard.least_used, rows[~leaves]
        leaves[~leaves] = choose(directory.keys[kept], directory.usage[kept], limits.max_keys)
    if limits.steps_to_live is not None:
        store.admission.forget(store.steps - limits.steps_to_live)
    keys = directory.keys[rows[leaves]].sort().values
    if len(keys):
        store.remove(rows[leaves], aside)
    return keys


def _refuse_pending(is_pending: bool) -> None:
    if is_pending:
        raise SharedError("Cannot evict while gradients are pending. Call the optimizer's step() or zero_grad()")
