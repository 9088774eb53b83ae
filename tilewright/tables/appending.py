"""Sums a table's sparse gradients by appending one to another, which leaves all arithmetic to the optimizer.

On a CPU, torch would merge them by row number, reordering their entries and rounding some together. The bits of a step
would then depend on which rows the keys happen to have, and so on the tiering.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.runtime.torch_private import current_graph_task_id, current_node

# In the metadata of a weight's accumulator: for each running pass, the gradients of its lookups after the first.
_GRADIENTS = "gradients"


def only_if_first(accumulator: Any, grad: Tensor) -> Tensor | None:
    """What a lookup gives to autograd. All but the first gradient of a pass are kept for `with_later_ones`."""
    by_pass = accumulator.metadata.setdefault(_GRADIENTS, {})
    if (task := current_graph_task_id()) not in by_pass:
        by_pass[task] = []
        return grad
    by_pass[task].append(grad)
    return None


def with_later_ones(grad: Tensor) -> Tensor | None:
    """For a hook on the weight: the whole gradient, if `grad` is not that."""
    if not (later := current_node().metadata.get(_GRADIENTS, {}).pop(current_graph_task_id(), None)):
        return None
    return _appended([grad, *later]) if grad.is_sparse else grad + _appended(later)


def append_in_place(earlier: Tensor | None, grad: Tensor) -> tuple[Tensor] | None:
    """For a pre-hook of the accumulator, which is left with nothing to add. None where torch may as well do it."""
    if earlier is None or not (earlier.is_sparse and grad.is_sparse and earlier._nnz()):
        return None
    nothing = torch.zeros_like(grad)
    earlier.data = _appended([earlier, grad])
    return (nothing,)


def _appended(grads: Sequence[Tensor]) -> Tensor:
    indices, values = torch.cat([each._indices() for each in grads], 1), torch.cat([each._values() for each in grads])
    return torch.sparse_coo_tensor(indices, values, grads[0].shape, check_invariants=False)
