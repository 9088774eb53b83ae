"""Float32 weights that linear and conv read through a lasting 16-bit copy, and whose gradients they add in place."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

_masters: weakref.WeakValueDictionary[int, Master] = weakref.WeakValueDictionary()


class Master:
    """`weight` is treated as a master for as long as this object lives."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self._copy: Tensor | None = None
        self._stamp: object = None
        _watch_optimizers()
        _masters[id(weight)] = self

    @classmethod
    def of(cls, weight: Tensor) -> Master:
        return _masters.get(id(weight)) or cls(weight)

    def copy(self, dtype: torch.dtype) -> Tensor:
        """A stale copy is replaced and not overwritten, because a graph may still hold it."""
        weight = self.weight
        stamp = (weight._version, weight.data_ptr(), weight.shape, weight.stride(), dtype)
        if self._copy is None or stamp != self._stamp:
            with torch.inference_mode(False):
                self._copy, self._stamp = weight.detach().to(dtype), stamp
        return self._copy

    def forget_copy(self) -> None:
        self._copy = None

    def gradient_to_add_to(self, view: tuple[Any, ...]) -> Tensor | None:
        """In a backward pass: the same view of `.grad`, if adding to it cannot be told from returning a gradient.

        A hook would miss this part, `autograd.grad` wants the gradient itself, and `create_graph` its history.
        """
        weight, grad = self.weight, self.weight.grad
        if grad is None or weight._backward_hooks or weight._post_accumulate_grad_hooks or torch.is_grad_enabled():
            return None
        if type(grad) is not Tensor or grad.layout != torch.strided or grad.requires_grad or not weight.requires_grad:
            return None
        if grad.dtype != weight.dtype or not _is_laid_out_alike(grad, weight) or not _will_accumulate(weight):
            return None
        torch.autograd.graph.increment_version(grad)
        return grad.as_strided(*view)


def lasting_copy(weight: Tensor, dtype: torch.dtype) -> Tensor | None:
    """None unless `weight` is a master. A compiled or captured graph casts for itself, as it could not see a step."""
    if torch.compiler.is_compiling() or (master := _masters.get(id(weight))) is None:
        return None
    if weight.dtype != torch.float32 or weight.is_inference():
        return None
    return None if weight.is_cuda and torch.cuda.is_current_stream_capturing() else master.copy(dtype)


def note_master(ctx: Any, weight: Tensor, copy: Tensor | None) -> None:
    """For an operator's `save`. Only our own wrappers pass a view of a master together with a view of its copy."""
    ctx.master = None
    if copy is not None and _masters and (master := _masters.get(id(_base(weight)))) is not None:
        if master._copy is _base(copy):
            ctx.master, ctx.master_view = master, (weight.shape, weight.stride())


def gradient_to_add_to(ctx: Any) -> Tensor | None:
    """For the `backward` of an operator that called `note_master`."""
    if ctx.master is None or torch.compiler.is_compiling():
        return None
    return ctx.master.gradient_to_add_to(ctx.master_view)


def _base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _is_laid_out_alike(first: Tensor, second: Tensor) -> bool:
    steps = zip(first.shape, first.stride(), second.stride(), strict=True)
    return first.shape == second.shape and all(size == 1 or one == other for size, one, other in steps)


def _will_accumulate(leaf: Tensor) -> bool:
    try:
        with torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(leaf).node
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        # Torch's answer for a leaf whose gradient `autograd.grad` returns.
        return False


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


@torch._disable_dynamo
def _after_step(*_: Any) -> None:
    """Fused optimizers leave `_version` alone, and some write through tensors that are not their parameters."""
    for master in list(_masters.values()):
        master.forget_copy()
