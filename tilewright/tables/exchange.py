"""Keeps the ranks of a group in step, and takes gradients to the ranks that own their rows.

A backward pass sends nothing while it runs, because ranks may reach different lookups, or none. Its gradients wait
until it ends. Every collective of a table then starts with a meeting, in which each rank says what it is there for
and whether it has gradients. Those are delivered first, so a rank that had no backward pass holds nobody up for good.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.runtime.torch_private import queue_callback
from tilewright.tables.collectives import swap_numbers, swap_rows
from tilewright.tables.ownership import order_by_owner

T = TypeVar("T")


class SharedError(RuntimeError):
    """All ranks raise this at the same point, so they stay in step."""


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


class Recipient(Protocol):
    """This rank's part of a table."""

    def empty_gradient(self) -> list[Tensor]: ...

    def accumulate(self, rows: Tensor, values: Tensor, *, overflowed: bool) -> None: ...


class _Notice(NamedTuple):
    """What one rank tells another in a meeting. `amount` is the number of rows that will follow."""

    purpose: int
    table: int
    amount: int
    overflowed: int = 0


class Exchange:
    """One for each process group. Tables are numbered in the order in which they were sharded.

    `was_late` is set on all ranks when one gets gradients only as it is about to clip or apply them.
    """

    def __init__(self, group: Any) -> None:
        self.group, self.rank, self.ranks = group, dist.get_rank(group), dist.get_world_size(group)
        self.next_number = 0
        self.was_late = False
        self._lock, self._was_cut_short = threading.RLock(), False
        self._shards: weakref.WeakValueDictionary[int, Recipient] = weakref.WeakValueDictionary()
        self._outbox: dict[int, list[Parcel]] = {}
        self._delivery: weakref.ref[Callable[[], None]] | None = None

    def enrol(self, shard: Recipient, number: int) -> None:
        self._shards[number] = shard
        self.next_number = number + 1

    def converse(self, work: Callable[..., T], *arguments: Any) -> T:
        """Runs a call that sends several messages. Those of another thread, or of a later call, never mix with them."""
        with self._lock:
            if self._was_cut_short:
                raise RuntimeError(
                    "An earlier collective call of a sharded HashEmbedding was cut short on this rank, so the others "
                    "may still be in it. Each shard is whole. Start the job anew from a checkpoint"
                )
            try:
                return work(*arguments)
            except BaseException as error:
                self._was_cut_short = self.ranks > 1 and not isinstance(error, SharedError)
                raise

    def post(self, table: int, parcel: Parcel) -> None:
        with self._lock:
            self.deliver_after_backward(parcel.values.device)
            self._outbox.setdefault(table, []).append(parcel)

    def deliver_after_backward(self, device: torch.device) -> None:
        """Call this in a backward pass. Passes that are nested in it leave their gradients to it."""

        def deliver() -> None:
            with self._lock:
                self._delivery = None
                self.meet(Purpose.END_OF_BACKWARD, device)

        with self._lock:
            self._forget_failed_pass()
            if self._delivery is None:
                queue_callback(deliver)
                self._delivery = weakref.ref(deliver)

    def meet(
        self, purpose: Purpose, device: torch.device, table: int = 0, amounts: list[int] | None = None
    ) -> list[int]:
        """Returns once all ranks are here for the same thing, with the amount that each has for this one."""
        return self.converse(self._meet, purpose, device, table, amounts)

    def _forget_failed_pass(self) -> None:
        """A backward pass that raises drops its callback. Its gradients must not outlive the next `zero_grad`."""
        if self._delivery is not None and self._delivery() is None:
            self._outbox.clear()
            self._delivery = None

    def _meet(self, purpose: Purpose, device: torch.device, table: int, amounts: list[int] | None) -> list[int]:
        self._forget_failed_pass()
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
                raise SharedError(_out_of_step(notices))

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
        self.was_late |= any(each.purpose in (Purpose.CLIPPING, Purpose.OPTIMIZER_STEP) for each in notices)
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
