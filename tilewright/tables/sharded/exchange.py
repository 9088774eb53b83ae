"""Keeps the ranks of a group in step, and takes gradients to the ranks that own their rows.

A backward pass sends nothing while it runs, because ranks may reach different lookups, or none. Its gradients wait
until it ends. Every collective of a table then starts with a meeting, in which each rank says what it is there for
and whether it has gradients. Those go first, so a rank that had no backward pass holds nobody up for good.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist

from tilewright.runtime.torch_private import queue_callback
from tilewright.tables.sharded.collectives import swap_numbers
from tilewright.tables.sharded.delivery import Outgoing, Parcel, deliver
from tilewright.tables.sharded.notices import Note, Notice, Purpose, out_of_step, packed_notes
from tilewright.tables.sharded.shared_errors import SharedError
from tilewright.tables.store import Store

T = TypeVar("T")


class Recipient(Protocol):
    """This rank's part of a table."""

    store: Store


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
        self._outbox: list[Parcel] = []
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

    def post(self, parcels: Sequence[Parcel]) -> None:
        with self._lock:
            self.deliver_after_backward(parcels[0].values.device)
            self._outbox += parcels

    def deliver_after_backward(self, device: torch.device) -> None:
        """Call this in a backward pass. Passes that are nested in it leave their gradients to it."""

        def at_end() -> None:
            with self._lock:
                self._delivery = None
                self.meet(Purpose.END_OF_BACKWARD, device)

        with self._lock:
            self._forget_failed_pass()
            if self._delivery is None:
                queue_callback(at_end)
                self._delivery = weakref.ref(at_end)

    def meet(
        self,
        purpose: Purpose,
        device: torch.device,
        table: int = 0,
        amounts: Sequence[Sequence[int]] = (),
        digest: int = 0,
        notes: Callable[[], Mapping[int, Note]] = dict,
    ) -> list[Notice]:
        """Returns once all ranks are here for the same call, with what each says to this one.

        Each list in `amounts` has a number for each rank. `notes` is called once all gradients have arrived.
        """
        return self.converse(self._meet, Notice(purpose, table, digest, 0, (), ()), device, amounts, notes)

    def _forget_failed_pass(self) -> None:
        """A backward pass that raises drops its callback. Its gradients must not outlive the next `zero_grad`."""
        if self._delivery is not None and self._delivery() is None:
            self._outbox.clear()
            self._delivery = None

    def _meet(
        self, own: Notice, device: torch.device, amounts: Sequence[Sequence[int]], notes: Callable[[], Any]
    ) -> list[Notice]:
        self._forget_failed_pass()
        while True:
            parcels, self._outbox = self._outbox, []
            outgoing = Outgoing(parcels, self.ranks) if parcels else None
            sent = [
                own._replace(
                    has_gradients=len(parcels),
                    amounts=[each[rank] for each in amounts],
                    notes=packed_notes(of_rank, self.next_number),
                ).numbers()
                for rank, of_rank in enumerate([notes()] * self.ranks if outgoing is None else outgoing.notes)
            ]
            notices = [Notice.of(each) for each in swap_numbers(sent, self.group, device)]
            if has_gradients := any(each.has_gradients for each in notices):
                self._deliver(outgoing, notices)
            if own.purpose == Purpose.END_OF_BACKWARD:
                return notices
            if not has_gradients and all(each.purpose != Purpose.END_OF_BACKWARD for each in notices):
                if any(each.call != own.call for each in notices):
                    raise SharedError(out_of_step(notices))
                return notices

    def _deliver(self, outgoing: Outgoing | None, notices: list[Notice]) -> None:
        self.was_late |= any(each.purpose in (Purpose.CLIPPING, Purpose.OPTIMIZER_STEP) for each in notices)
        notices = [each if each.has_gradients else each._replace(notes=[0] * self.next_number) for each in notices]
        numbers = [number for number in range(self.next_number) if any(each.notes[number] for each in notices)]
        deliver(outgoing, notices, {number: self._shards[number].store for number in numbers}, self.group)


# Held weakly, so that a destroyed process group can be freed.
_exchanges: weakref.WeakValueDictionary[int, Exchange] = weakref.WeakValueDictionary()


def exchange_of(group: Any) -> Exchange:
    if (exchange := _exchanges.get(id(group))) is None:
        exchange = _exchanges[id(group)] = Exchange(group)
    return exchange
