"""Parameters, their state and their gradients, as the lists of matrices that a sparse optimizer's operator takes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.common.tensors import is_distributed
from tilewright.kernels.shared.batches import passes
from tilewright.ops.sparse_adam import write_back
from tilewright.optim.sparse_gradients import ids_and_rows
from tilewright.tables.store import Store


class _Update(NamedTuple):
    weight: Tensor
    state: list[Tensor]
    ids: Tensor
    grads: Tensor
    row_keys: Tensor | None
    step: int


class RowUpdates:
    """Tables of one kind, dtype and device share a call of the operator."""

    def __init__(self) -> None:
        self._by_kind: dict[tuple[Any, ...], list[_Update]] = {}
        self._originals: list[Tensor] = []
        self._reshaped: list[Tensor] = []
        self._hashed: list[Tensor] = []

    def add(self, param: Tensor, store: Store | None, state: list[Tensor], step: int) -> None:
        """Nothing happens if the gradient names no row. A dense one names all."""
        if (grad := param.grad) is None:
            return
        if store is None and is_distributed(param):
            raise RuntimeError("This optimizer cannot update a DTensor. Give those to another, such as tw.optim.AdamW")
        if grad.is_sparse:
            leading, (ids, grads) = grad.sparse_dim(), ids_and_rows(grad)
        else:
            leading, ids, grads = 1, torch.arange(math.prod(grad.shape[:1]), device=grad.device), grad
        if not grads.numel():
            return
        weight = param if store is None else store.rows
        if leading != 1 or weight.ndim != 2:
            weight, *state = self._as_matrices(leading, weight, state)
            grads = grads.reshape(len(ids), -1)
        keys = None if store is None else store.directory.keys
        kind = (store is None, weight.dtype, weight.device, grads.dtype)
        self._by_kind.setdefault(kind, []).append(_Update(weight, state, ids, grads, keys, step))
        if store is not None:
            self._hashed.append(param)
            store.changes.note_gradient(store.directory, grad)

    def apply(self, operator: Any, settings: Callable[[bool], list[float]]) -> None:
        """`settings` is told whether the tables are hash tables."""
        for updates in self._calls():
            weights, states, ids, grads, keys, steps = zip(*updates, strict=True)
            state, are_hashed = [each for one in zip(*states, strict=True) for each in one], keys[0] is not None
            operator(weights, state, ids, grads, keys if are_hashed else (), steps, settings(are_hashed))
        write_back(self._originals, self._reshaped)
        torch.autograd.graph.increment_version(self._hashed)

    def _calls(self) -> Iterator[list[_Update]]:
        for updates in self._by_kind.values():
            yield from ([updates[n] for n in numbers] for numbers in passes([each.weight for each in updates]))

    def _as_matrices(self, leading: int, weight: Tensor, state: list[Tensor]) -> list[Tensor]:
        """`leading` dimensions number the rows."""
        if leading != 1 and any(each.shape != weight.shape for each in state):
            raise RuntimeError(f"A state for each row needs a gradient with one sparse dimension, not {leading}")
        matrices = [each.reshape(math.prod(weight.shape[:leading]), -1) for each in (weight, *state)]
        self._originals += [weight, *state]
        self._reshaped += matrices
        return matrices
