"""Autograd for a weight that grows while graphs that use it are alive.

Autograd notes a leaf's shape when the first of the live graphs is built, and refuses a gradient of any other. So a
lookup's sparse gradient travels under that noted shape, and a hook on the weight gives it the present one on arrival.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops.library import define
from tilewright.runtime.torch_private import backward_hooks, current_graph_task_id, input_metadata, set_backward_hooks
from tilewright.tables.appending import append_in_place, only_if_first, with_later_ones
from tilewright.tables.directory import RESERVED_ROWS
from tilewright.tables.protection import unprotected
from tilewright.tables.store import Store, fit_gradient


class _Arrival:
    # Tells torch that a copy of the weight may do without this hook. The copy's table adds its own.
    __torch_unserializable__ = True

    def __init__(self, store: Store) -> None:
        self._store = weakref.ref(store)

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if (store := self._store()) is None or grad is None:
            return None
        if grad.is_sparse:
            # A hook may not return a tensor of another shape.
            fit_gradient(grad, store.rows)
        return with_later_ones(grad)


def watch_weight(store: Store) -> None:
    """Best called before the user can add hooks, which would see the gradient before it is resized."""
    weight = store.weight
    if not any(isinstance(hook, _Arrival) for hook in (backward_hooks(weight) or {}).values()):
        was_trained = weight.requires_grad
        weight.requires_grad_().register_hook(_Arrival(store))
        weight.requires_grad_(was_trained)
    # A weight that was swapped for one with memory still lists its hooks, but calls them only once they are set anew.
    set_backward_hooks(weight, backward_hooks(weight))


def refuse_after_removal(store: Store, removals: int) -> None:
    """`removals` is what the store counted at the lookup."""
    if store.removals != removals:
        raise RuntimeError(
            "Keys left a HashEmbedding between a lookup and its backward pass, so its gradient could reach other "
            "keys' rows. Evict or load after the optimizer's step"
        )


class Claim(NamedTuple):
    """What a lookup must remember for its gradient: what the store counted as `removals`, and the step that it noted
    beside each key, or 0."""

    store: Store
    removals: int
    counted_in: int

    @classmethod
    def on(cls, store: Store, was_counted: bool) -> Claim:
        return cls(store, store.removals, store.steps + 1 if was_counted else 0)

    def gradient(self, accumulator: Any, indices: Tensor, values: Tensor) -> Tensor | None:
        """What the lookup's node returns for the weight, whose node is `accumulator`."""
        self.store.journal.run(_announce, self, accumulator, indices)
        grad = torch.sparse_coo_tensor(indices, values, input_metadata(accumulator)[0].shape, check_invariants=False)
        return only_if_first(accumulator, grad)


class RowsOf(torch.autograd.Function):
    """The first `count` rows of the table's weight, as a tensor that later growth leaves alone."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, claim: Claim, count: int, has_unknown: bool) -> Tensor:
        ctx.claim, ctx.has_unknown = claim, has_unknown
        ctx.set_materialize_grads(False)
        return claim.store.rows.data[:count]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        if grad is None:
            return None, None, None, None
        indices, values = grad._indices(), grad._values()
        if ctx.has_unknown:
            kept = (indices[0] >= RESERVED_ROWS).nonzero().view(-1)
            indices, values = indices[:, kept], values.index_select(0, kept)
        return ctx.claim.gradient(ctx.next_functions[0][0], indices, values), None, None, None


def _announce(claim: Claim, accumulator: Any, indices: Tensor) -> None:
    """Another thread may grow the table or evict from it until `accumulator` runs, but not while it does."""
    store, removals, counted_in = claim
    refuse_after_removal(store, removals)
    if (by_pass := accumulator.metadata.get("removals")) is None:
        by_pass = {}
        accumulator.register_hook(lambda *_: store.journal.end_accumulation())
        accumulator.register_prehook(partial(store.journal.run, _before_accumulation, store, by_pass))
        accumulator.metadata["removals"] = by_pass
    by_pass.setdefault(current_graph_task_id(), removals)
    store.changes.vouch(indices, counted_in)


def _before_accumulation(store: Store, removals_by_pass: dict[int, int], grads: tuple[Tensor | None]) -> Any:
    refuse_after_removal(store, removals_by_pass.pop(current_graph_task_id(), store.removals))
    if grads[0] is not None:
        fit_gradient(grads[0], store.rows)
        with unprotected():
            earlier = store.weight.grad
        fit_gradient(earlier, store.rows)
        store.has_new_gradient = True
        store.journal.begin_accumulation()
        return append_in_place(earlier, grads[0])
    return None


def _refuse(grad: Tensor) -> Tensor:
    raise RuntimeError(
        "Under torch.compile, a hash table in eval() has no gradient. Call train(), or requires_grad_(False) on it"
    )


_refuse_gradient = define("refuse_table_gradient(Tensor grad) -> Tensor", run=_refuse, fake=torch.empty_like)


class RowsWithoutGradient(torch.autograd.Function):
    """A compiled graph cannot give a sparse gradient. This compiles all the same, and raises if one is asked for."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor) -> Tensor:
        return rows.view_as(rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _refuse_gradient(grad), None
