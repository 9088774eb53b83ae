"""Let all uses of one sparse tensor send their gradients to one dense list of values.

Otherwise autograd adds them as sparse tensors. On a CPU that raises for float16 COO and for 16-bit CSR, and gives a
malformed tensor for batched CSR.
"""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass
class _FirstUse:
    tensor: weakref.ref[Tensor]
    node: Any
    indices: tuple[Tensor, ...]
    values: Tensor


# By the tensor's id. Only the graphs of its uses keep an item alive.
_FIRST_USES: weakref.WeakValueDictionary[int, _FirstUse] = weakref.WeakValueDictionary()


def share_gradient(tensor: Any, values: Tensor, *indices: Tensor) -> Tensor:
    """`values`, just read from the sparse `tensor` at `indices`, with their gradient led to those of its first use."""
    if not (isinstance(tensor, Tensor) and values.requires_grad):
        return values
    first = _FIRST_USES.get(id(tensor))
    if first is None or not _still_holds(first, tensor, values, indices):
        first = _FIRST_USES[id(tensor)] = _FirstUse(weakref.ref(tensor), tensor.grad_fn, indices, values)
    shared: Tensor = _Redirect.apply(first.values, values.detach(), first)
    return shared


def _still_holds(first: _FirstUse, tensor: Tensor, values: Tensor, indices: tuple[Tensor, ...]) -> bool:
    """The values may have changed since, as they are read afresh. Nothing else may."""
    return (
        first.tensor() is tensor
        and first.node is tensor.grad_fn
        and (first.values.dtype, first.values.device, first.values.shape) == (values.dtype, values.device, values.shape)
        and len(first.indices) == len(indices)
        and all(map(torch.equal, first.indices, indices))
    )


class _Redirect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, target: Tensor, values: Tensor, first: _FirstUse) -> Tensor:
        ctx.first = first
        return values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad, None, None
