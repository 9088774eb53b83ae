"""The sharded mode of a table: this rank holds the keys that it owns, and fetches the others' rows."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tilewright.tables.replay import RecentLookups
from tilewright.tables.sharded.collectives import gather_rows, swap_rows
from tilewright.tables.sharded.exchange import Exchange
from tilewright.tables.sharded.notices import Notice, Purpose
from tilewright.tables.sharded.ownership import order_by_owner, owner_of
from tilewright.tables.store import Store


class Shard:
    """Methods are collective unless they say otherwise."""

    def __init__(self, store: Store, exchange: Exchange, number: int) -> None:
        self.store, self.exchange, self.number = store, exchange, number
        self.recent: Any = RecentLookups()
        exchange.enrol(self, number)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A sharded table cannot be copied or pickled. Save it with FlexCheckpoint")

    def meet(self, purpose: Purpose, amounts: Sequence[Sequence[int]] = (), **more: Any) -> list[Notice]:
        return self.exchange.meet(purpose, self.store.rows.device, self.number, amounts, **more)

    def route(self, keys: Tensor, *others: Tensor) -> list[Tensor]:
        """Takes keys, and a row of each other tensor, to their owners. Of equal keys the lowest rank's is kept."""
        order, sent = order_by_owner(owner_of(keys, self.exchange.ranks), self.exchange.ranks)
        expected = [notice.amounts[0] for notice in self.meet(Purpose.INSERT, [sent])]
        arrived = swap_rows([each[order] for each in (keys, *others)], sent, expected, self.exchange.group)
        ascending, order = arrived[0].sort(stable=True)
        is_first = torch.ones_like(ascending, dtype=torch.bool)
        is_first[1:] = ascending[1:] != ascending[:-1]
        return [each[order[is_first]] for each in arrived]

    def on_any_rank(self, purpose: Purpose, flag: bool) -> bool:
        return any(notice.amounts[0] for notice in self.meet(purpose, [[int(flag)] * self.exchange.ranks]))

    def all_evicted(self, own: Tensor) -> Tensor:
        (keys,), _ = gather_rows([own], self.exchange.group)
        if len(keys):
            # This rank's live graphs may hold row numbers that another rank has just freed.
            self.store.journal.run(self.store.drop_gradients)
        return keys.sort().values

    def end_step(self) -> None:
        """Local."""
        self.recent.clear()


def by_exchange(shards: Iterable[Shard]) -> Iterable[list[Shard]]:
    """Those of each process group, in an order that is the same on all ranks."""
    groups: dict[Exchange, list[Shard]] = {}
    for shard in sorted(shards, key=lambda each: each.number):
        groups.setdefault(shard.exchange, []).append(shard)
    return groups.values()
