"""Let all uses of one sparse tensor send their gradients to one dense list of values.

Otherwise autograd adds them as sparse tensors. On a CPU that raises for float16 COO and for 16-bit CSR, and gives a
malformed tensor for batched CSR.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.sparse.pattern_indices import Rows, coordinates


@dataclass
class _FirstUse:
    tensor: weakref.ref[Tensor]
    node: Any
    indices: Rows | Tensor
    values: Tensor


# By the tensor's id. Only the graphs of its uses keep an item alive.
_FIRST_USES: weakref.WeakValueDictionary[int, _FirstUse] = weakref.WeakValueDictionary()


def share_gradient(
    tensor: Tensor, values: Tensor, indices: Rows | Tensor, track: Callable[[], tuple[Rows | Tensor, Tensor]]
) -> Tensor:
    """`values`, just read from the sparse `tensor`, with their gradient led to those of its first use.

    They lie at the CSR or COO `indices`. If this is the first use, `track()` returns a copy of those, and the values
    with a place in the graph.
    """
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return values
    first = _FIRST_USES.get(id(tensor))
    if first is None or not _still_holds(first, tensor, values, indices):
        first = _FIRST_USES[id(tensor)] = _FirstUse(weakref.ref(tensor), tensor.grad_fn, *track())
    return _Redirect.apply(first.values, values.detach(), first)


def _still_holds(first: _FirstUse, tensor: Tensor, values: Tensor, indices: Rows | Tensor) -> bool:
    """The values may have changed since, as they are read afresh. Nothing else may."""
    return (
        first.tensor() is tensor
        and first.node is tensor.grad_fn
        and (first.values.dtype, first.values.device, first.values.shape) == (values.dtype, values.device, values.shape)
        and same_entries(first.indices, indices)
    )


def same_entries(a: Rows | Tensor, b: Rows | Tensor) -> bool:
    if isinstance(a, Rows) and isinstance(b, Rows):
        return _same(a.col, b.col) and _same(a.crow, b.crow)
    return _same(*(coordinates(each) if isinstance(each, Rows) else each for each in (a, b)))


def _same(a: Tensor, b: Tensor) -> bool:
    return a.is_set_to(b) or torch.equal(a, b)


class _Redirect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, values: Tensor, first: _FirstUse) -> Tensor:
        ctx.first = first
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None
