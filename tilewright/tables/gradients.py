"""Autograd for a weight that grows while graphs that use it are alive.

Autograd notes a leaf's shape when the first of the live graphs is built, and refuses a gradient of any other. So a
lookup's sparse gradient travels under that noted shape, and a hook on the weight gives it the present one on arrival.
"""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright.ops.library import define
from tilewright.tables.directory import RESERVED_ROWS

if TYPE_CHECKING:
    from tilewright.tables.table import KeyedTable


class _Arrival:
    # Tells torch that a copy of the weight may do without this hook. The copy's table adds its own.
    __torch_unserializable__ = True

    def __init__(self, table: KeyedTable) -> None:
        self._table = weakref.ref(table)

    def __call__(self, grad: Tensor | None) -> None:
        if (table := self._table()) is not None and grad is not None and grad.is_sparse:
            if grad.shape != table.weight.shape:
                # A hook may not return a tensor of another shape.
                grad.sparse_resize_(table.weight.shape, 1, 1)


def watch_weight(table: KeyedTable) -> None:
    """Best called before the user can add hooks, which would see the gradient before it is resized."""
    weight = table.weight
    if not any(isinstance(hook, _Arrival) for hook in (weight._backward_hooks or {}).values()):
        was_trained = weight.requires_grad
        weight.requires_grad_().register_hook(_Arrival(table))
        weight.requires_grad_(was_trained)


class RowsOf(torch.autograd.Function):
    """The first `count` rows of the table's weight, as a tensor that later growth leaves alone."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, table: KeyedTable, count: int, has_unknown: bool) -> Tensor:
        ctx.table, ctx.removals, ctx.has_unknown = table, table.removals, has_unknown
        ctx.set_materialize_grads(False)
        return weight.data[:count]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, None, None, None]:
        table = ctx.table
        if grad is None:
            return None, None, None, None
        if table.removals != ctx.removals:
            raise RuntimeError(
                f"Keys left the {type(table).__name__} between a lookup and its backward pass, so its gradient could "
                "reach other keys' rows. Evict or load after the optimizer's step"
            )
        indices, values = grad._indices(), grad._values()
        if ctx.has_unknown:
            kept = (indices[0] >= RESERVED_ROWS).nonzero().view(-1)
            indices, values = indices[:, kept], values.index_select(0, kept)
        table.has_new_gradient = True
        noted_shape = ctx.next_functions[0][0]._input_metadata[0].shape
        return torch.sparse_coo_tensor(indices, values, noted_shape, check_invariants=False), None, None, None


def _refuse(grad: Tensor) -> Tensor:
    raise RuntimeError(
        "Under torch.compile, a hash table in eval() has no gradient. Call train(), or requires_grad_(False) on it"
    )


_refuse_gradient = define("refuse_table_gradient(Tensor grad) -> Tensor", run=_refuse, fake=torch.empty_like)


class RowsWithoutGradient(torch.autograd.Function):
    """A compiled graph cannot give a sparse gradient. This compiles all the same, and raises if one is asked for."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _refuse_gradient(grad)
