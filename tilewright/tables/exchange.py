"""Keeps the ranks of a group in step, and takes gradients to the ranks that own their rows.

A backward pass sends nothing while it runs, because ranks may reach different lookups, or none. Its gradients wait
until it ends. Every collective of a table then starts with a meeting, in which each rank says what it is there for
and whether it has gradients. Those are delivered first, so a rank that had no backward pass holds nobody up for good.
"""

from __future__ import annotations

import weakref
from enum import IntEnum
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.tables.collectives import swap_numbers, swap_rows
from tilewright.tables.ownership import order_by_owner
from tilewright.tables.replay import is_recomputing

if TYPE_CHECKING:
    from tilewright.tables.shard import Shard


class Purpose(IntEnum):
    GRADIENTS = 0
    END_OF_BACKWARD = 1
    TRAINING_LOOKUP = 2
    EVAL_LOOKUP = 3
    OPTIMIZER_STEP = 4
    INSERT = 5
    EVICT = 6
    CLIPPING = 7


class Parcel(NamedTuple):
    """Rows of a gradient, each with the rank that owns it and its row number there."""

    owners: Tensor
    rows: Tensor
    values: Tensor


class _Notice(NamedTuple):
    """What one rank tells another in a meeting. `amount` is the number of rows that will follow."""

    purpose: int
    table: int
    amount: int
    overflowed: int = 0


class Exchange:
    """One for each process group. Tables are numbered in the order in which they were sharded."""

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.ranks = group, dist.get_rank(group), dist.get_world_size(group)
        self.next_number = 0
        self._shards: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()
        self._outbox: dict[int, list[Parcel]] = {}
        self._delivery_is_queued = False

    def enrol(self, shard: Shard, number: int) -> None:
        self._shards[number] = shard
        self.next_number = number + 1

    def post(self, table: int, parcel: Parcel) -> None:
        self._outbox.setdefault(table, []).append(parcel)
        self.deliver_after_backward(parcel.values.device)

    def deliver_after_backward(self, device: torch.device) -> None:
        """Call this in a backward pass. Passes that are nested in it leave their gradients to it."""

        def deliver() -> None:
            self._delivery_is_queued = False
            self.meet(Purpose.END_OF_BACKWARD, device)

        if not self._delivery_is_queued:
            self._delivery_is_queued = True
            torch.autograd.Variable._execution_engine.queue_callback(deliver)

    def meet(
        self, purpose: Purpose, device: torch.device, table: int = 0, amounts: list[int] | None = None
    ) -> list[int]:
        """Returns once all ranks are here for the same thing, with the amount that each has for this one."""
        if self._delivery_is_queued and not is_recomputing():
            # A backward pass raised an error. What it posted must not outlive the `zero_grad` that follows.
            self._delivery_is_queued = False
            self._outbox.clear()
        while True:
            if self._outbox:
                self._send_first_gradient()
                continue
            notices = self._swap([_Notice(purpose, table, each) for each in amounts or [0] * self.ranks], device)
            if any(each.purpose == Purpose.GRADIENTS for each in notices):
                self._deliver(notices, None, [0] * self.ranks)
            elif purpose == Purpose.END_OF_BACKWARD or all(each[:2] == (purpose, table) for each in notices):
                return [each.amount for each in notices]
            elif all(each.purpose != Purpose.END_OF_BACKWARD for each in notices):
                raise RuntimeError(_out_of_step(notices))

    def _swap(self, notices: list[_Notice], device: torch.device) -> list[_Notice]:
        return [_Notice(*each) for each in swap_numbers(notices, self.group, device)]

    def _send_first_gradient(self) -> None:
        table = min(self._outbox)
        owners, rows, values = map(torch.cat, zip(*self._outbox[table], strict=True))
        order, sent = order_by_owner(owners, self.ranks)
        overflowed = int(not values.isfinite().all())
        notices = self._swap([_Notice(Purpose.GRADIENTS, table, each, overflowed) for each in sent], values.device)
        if _next_table(notices) == table:
            del self._outbox[table]
            self._deliver(notices, [rows[order], values[order]], sent)
        else:
            self._deliver(notices, None, [0] * self.ranks)

    def _deliver(self, notices: list[_Notice], gradient: list[Tensor] | None, sent: list[int]) -> None:
        table = _next_table(notices)
        shard, nothing = self._shards[table], _Notice(Purpose.GRADIENTS, table, 0)
        notices = [each if each[:2] == nothing[:2] else nothing for each in notices]
        expected = [each.amount for each in notices]
        rows, values = swap_rows(gradient or shard.empty_gradient(), sent, expected, self.group)
        shard.accumulate(rows, values / self.ranks, overflowed=any(each.overflowed for each in notices))


def _next_table(notices: list[_Notice]) -> int:
    return min(each.table for each in notices if each.purpose == Purpose.GRADIENTS)


def _out_of_step(notices: list[_Notice]) -> str:
    doings = (
        f"rank {rank} is in {Purpose(each.purpose).name.lower().replace('_', ' ')} of table {each.table}"
        for rank, each in enumerate(notices)
    )
    return (
        f"The ranks of a sharded table are out of step: {', '.join(doings)}. "
        "Every rank must make the same calls in the same order and mode, with an empty tensor if it has no keys"
    )


# Held weakly, so that a destroyed process group can be freed.
_exchanges: weakref.WeakValueDictionary[int, Exchange] = weakref.WeakValueDictionary()


def exchange_of(group: Any) -> Exchange:
    if (exchange := _exchanges.get(id(group))) is None:
        exchange = _exchanges[id(group)] = Exchange(group)
    return exchange
