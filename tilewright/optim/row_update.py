"""A parameter, its state and its gradient, as the matrices that a sparse optimizer's operator takes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.common.tensors import is_distributed
from tilewright.ops.sparse_adam import reshaped_for_writing
from tilewright.optim.sparse_gradients import ids_and_rows
from tilewright.tables.store import Store


class RowUpdate(NamedTuple):
    """Only a hash table has `row_keys`. Each id's summed gradient is to be multiplied by `grad_factor`."""

    weight: Tensor
    state: list[Tensor]
    ids: Tensor
    grads: Tensor
    row_keys: Tensor | None
    step: int
    grad_factor: float


@contextmanager
def rows_to_update(
    param: Tensor, store: Store | None, state: list[Tensor], step: int, grad_factor: float
) -> Iterator[RowUpdate | None]:
    """None if the gradient names no row. A dense one names all."""
    if (grad := param.grad) is None or not (grad._nnz() if grad.is_sparse else grad.numel()):
        yield None
        return
    if is_distributed(param):
        raise RuntimeError("This optimizer cannot update a DTensor. Give those to another, such as tw.optim.AdamW")
    leading = grad.sparse_dim() if grad.is_sparse else 1
    rows, width = math.prod(param.shape[:leading]), math.prod(param.shape[leading:])
    ids, grads = ids_and_rows(grad) if grad.is_sparse else (torch.arange(rows, device=grad.device), grad)
    with ExitStack() as written_back:
        matrices = []
        for tensor in [param if store is None else store.rows, *state]:
            is_by_row = tensor.shape != param.shape
            if is_by_row and leading != 1:
                raise RuntimeError(f"A state for each row needs a gradient with one sparse dimension, not {leading}")
            matrices += written_back.enter_context(reshaped_for_writing([tensor], (rows, 1 if is_by_row else width)))
        keys = None if store is None else store.directory.keys
        yield RowUpdate(matrices[0], matrices[1:], ids, grads.reshape(len(ids), width), keys, step, grad_factor)
    if store is not None:
        torch.autograd.graph.increment_version(param)
