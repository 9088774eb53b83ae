"""On a CPU, torch's sum of two batched CSR tensors is malformed, and it says nothing. These guards refuse that sum."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.hooks import unserializable_hook

from tilewright.ops.library import between_graphs
from tilewright.runtime.torch_private import backward_hooks

_REMEDY = "Use the COO layout, or dense values with a Pattern"


def is_added_wrongly(tensor: Tensor) -> bool:
    return tensor.layout == torch.sparse_csr and tensor.is_cpu and tensor.crow_indices().dim() > 1


def refusal(what: str) -> RuntimeError:
    return RuntimeError(f"PyTorch adds batched CSR tensors wrongly on a CPU, and {what}. {_REMEDY}")


def guard_gradient(tensor: Tensor) -> None:
    """For a tensor that is about to get a gradient from us."""
    if is_added_wrongly(tensor) and _refuse_malformed not in (backward_hooks(tensor) or {}).values():
        tensor.register_hook(_refuse_malformed)
        _watch_optimizers()


@unserializable_hook
def _refuse_malformed(grad: Tensor | None) -> None:
    if grad is not None and is_added_wrongly(grad) and grad.col_indices().dim() != grad.crow_indices().dim():
        raise refusal("has added two gradients of one, because it also feeds a function outside tw.ops.sparse")


@functools.cache
def _watch_optimizers() -> None:
    # Dynamo would guard on the learning rates in the groups that the hook reads, and compile again for each one.
    register_optimizer_step_pre_hook(between_graphs(_refuse_step))


def _refuse_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Torch's other optimizers raise by themselves."""
    if isinstance(optimizer, torch.optim.SGD):
        params = (param for group in optimizer.param_groups for param in group["params"])
        if any(param.requires_grad and is_added_wrongly(param) for param in params):
            raise refusal("torch.optim.SGD would corrupt such a parameter")
