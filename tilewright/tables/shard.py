"""The sharded mode of a table: this rank holds the keys that it owns, and fetches the others' rows."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor

from tilewright.runtime.torch_private import will_engine_execute_node
from tilewright.tables.collectives import gather_rows, swap_rows
from tilewright.tables.directory import RESERVED_ROWS, UNKNOWN_ROW
from tilewright.tables.exchange import Exchange, Parcel, Purpose
from tilewright.tables.gradients import RowsOf, refuse_after_removal
from tilewright.tables.ownership import order_by_owner, owner_of
from tilewright.tables.replay import RecentLookups, is_recomputing
from tilewright.tables.shared_errors import raising_on_all_ranks
from tilewright.tables.store import Store
from tilewright.tables.tiered import TieredStore

T = TypeVar("T")

# From keys and how often each occurs, to their row numbers on this rank and a copy of those rows.
Serve = Callable[[Tensor, Tensor], list[Tensor]]


class _Fetched(NamedTuple):
    """`values` is a small table: the reserved rows, then one for each distinct key. `places` has each key's row in it.

    `owners` and `rows` tell where the rows of the distinct keys came from, and `removals` until when that holds.
    A tiered table has the keys for `rows`: an owner cannot know how long the graphs of other ranks need a row to stay.
    """

    places: Tensor
    values: Tensor
    owners: Tensor
    rows: Tensor
    removals: int
    # No rank can find these rows again by itself, so `RecentLookups` must always keep them.
    has_unknown: bool = True


class Shard:
    """Methods are collective unless they say otherwise."""

    def __init__(self, store: Store, exchange: Exchange, number: int) -> None:
        self.store, self.exchange, self.number = store, exchange, number
        self._recent: Any = RecentLookups()
        exchange.enrol(self, number)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A sharded table cannot be copied or pickled. Save it with FlexCheckpoint")

    def meet(self, purpose: Purpose, amounts: list[int] | None = None) -> list[int]:
        return self.exchange.meet(purpose, self.store.rows.device, self.number, amounts)

    def locate(self, keys: Tensor, training: bool, serve: Serve) -> tuple[Tensor, Tensor]:
        """The place of each key in a small table, and that table: a copy of the rows that these keys need."""
        if not is_recomputing():
            fetched = self.exchange.converse(self._fetch, keys, training, serve)
            self._recent.remember(keys, fetched)
        elif (fetched := self._recent.recall(keys)) is None:
            raise RuntimeError(
                "In a backward pass, a sharded table can only repeat a checkpointed lookup: "
                "one since the optimizer's step, with the same keys"
            )
        if torch.is_grad_enabled() and self.store.weight.requires_grad:
            return fetched.places, _FetchedRows.apply(self.store.weight, self, fetched)
        return fetched.places, fetched.values

    def route(self, keys: Tensor, *others: Tensor) -> list[Tensor]:
        """Takes keys, and a row of each other tensor, to their owners. Of equal keys the lowest rank's is kept."""
        order, sent = order_by_owner(owner_of(keys, self.exchange.ranks), self.exchange.ranks)
        expected = self.meet(Purpose.INSERT, sent)
        arrived = swap_rows([each[order] for each in (keys, *others)], sent, expected, self.exchange.group)
        ascending, order = arrived[0].sort(stable=True)
        is_first = torch.ones_like(ascending, dtype=torch.bool)
        is_first[1:] = ascending[1:] != ascending[:-1]
        return [each[order[is_first]] for each in arrived]

    def on_any_rank(self, purpose: Purpose, flag: bool) -> bool:
        return any(self.meet(purpose, [int(flag)] * self.exchange.ranks))

    def all_evicted(self, own: Tensor) -> Tensor:
        (keys,), _ = gather_rows([own], self.exchange.group)
        if len(keys):
            # This rank's live graphs may hold row numbers that another rank has just freed.
            self.store.journal.run(self.store.drop_gradients)
        return keys.sort().values

    def empty_gradient(self) -> list[Tensor]:
        weight = self.store.rows
        return [weight.new_empty(0, dtype=torch.int64), weight[:0]]

    def accumulate(self, rows: Tensor, values: Tensor, *, overflowed: bool) -> None:
        """An overflow anywhere shows on every rank, so that a loss scaler skips the step on all or none."""
        store = self.store
        with torch.inference_mode(False), torch.enable_grad():
            if isinstance(store, TieredStore):
                rows, weight = self._on_all_ranks_or_none(store.journal.run, _resident_rows, store, rows)
            else:
                weight = store.journal.run(_all_rows, store)
        if overflowed:
            rows = torch.cat([rows, rows.new_full((1,), UNKNOWN_ROW)])
            values = torch.cat([values, values.new_full((1, values.shape[1]), torch.nan)])
        with torch.inference_mode(False), torch.enable_grad():
            weight.backward(torch.sparse_coo_tensor(rows[None], values, weight.shape, check_invariants=False))

    def end_step(self) -> None:
        """Local."""
        self._recent.clear()

    @torch.no_grad()
    def _fetch(self, keys: Tensor, training: bool, serve: Serve) -> _Fetched:
        group = self.exchange.group
        distinct, which, occurrences = keys.unique(return_inverse=True, return_counts=True)
        owners = owner_of(distinct, self.exchange.ranks)
        order, sent = order_by_owner(owners, self.exchange.ranks)
        expected = self.meet(Purpose.TRAINING_LOOKUP if training else Purpose.EVAL_LOOKUP, sent)
        asked_keys, asked_occurrences = swap_rows([distinct[order], occurrences[order]], sent, expected, group)
        is_tiered = isinstance(self.store, TieredStore)
        answer = partial(serve, asked_keys, asked_occurrences)
        rows, values = swap_rows(self._on_all_ranks_or_none(answer) if is_tiered else answer(), expected, sent, group)
        places = torch.empty_like(order)
        own_places = torch.arange(RESERVED_ROWS, RESERVED_ROWS + len(rows), device=rows.device)
        places[order] = torch.where(rows < RESERVED_ROWS, rows, own_places)
        values = torch.cat([values.new_zeros(RESERVED_ROWS, values.shape[1]), values])
        return _Fetched(
            places[which], values, owners[order], distinct[order] if is_tiered else rows, self.store.removals
        )

    def _on_all_ranks_or_none(self, work: Callable[..., T], *arguments: Any) -> T:
        return raising_on_all_ranks(partial(work, *arguments), self.exchange.group, self.store.rows.device)


def _all_rows(store: Store) -> Tensor:
    return RowsOf.apply(store.weight, store, len(store.rows), False, False)


def _resident_rows(store: TieredStore, keys: Tensor) -> tuple[Tensor, Tensor]:
    store.make_resident(keys, None, admits=False)
    store.hold(keys, weight := _all_rows(store))
    return store.directory.find(keys), weight


class _FetchedRows(torch.autograd.Function):
    """Its gradient does not flow to this rank's weight. It is posted to the owners of the rows."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, shard: Shard, fetched: _Fetched) -> Tensor:
        ctx.shard, ctx.removals, ctx.owners, ctx.rows = shard, fetched.removals, fetched.owners, fetched.rows
        ctx.set_materialize_grads(False)
        return fetched.values.detach()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[None, None, None]:
        if grad is None:
            return None, None, None
        _check_backward(ctx)
        # A sum in 16 bits would round or overflow, so those rows are left for the optimizer to add.
        grad = grad.coalesce() if grad.element_size() >= 4 else grad
        kept = (grad._indices()[0] >= RESERVED_ROWS).nonzero().view(-1)
        which = grad._indices()[0, kept] - RESERVED_ROWS
        shard = ctx.shard
        shard.exchange.post(shard.number, Parcel(ctx.owners[which], ctx.rows[which], grad._values()[kept]))
        return None, None, None


def _check_backward(ctx: Any) -> None:
    refuse_after_removal(ctx.shard.store, ctx.removals)
    try:
        # Torch refuses this question about a leaf whose gradient `torch.autograd.grad` is to return.
        will_engine_execute_node(ctx.next_functions[0][0])
    except RuntimeError:
        raise RuntimeError("torch.autograd.grad cannot give a sharded table's gradient. Use backward()") from None
