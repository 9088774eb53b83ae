"""The operators under the sparse optimizers. Each updates the touched rows of any number of tables, in place.

The lists have an entry for each table, and all their tensors but `ids` are matrices. `state` holds the first tensor of
each table's state, then the second. `row_keys` is empty unless the tables are hash tables. `settings` are the arguments
of the optimizer's function here, after the step count.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.common.tensors import is_expanded
from tilewright.kernels.tables import adam, descent
from tilewright.kernels.tables.rows import Updates
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.checks import FLOAT_DTYPES
from tilewright.ops.embedding import ID_DTYPES
from tilewright.ops.library import define


def adam_step(step: int, grad_factor: float, lr: float, beta1: float, beta2: float, eps: float, decay: float) -> Any:
    unbiased = rmsprop_step(step, grad_factor, lr, beta1, beta2, eps, decay)
    return unbiased._replace(rate=lr * (math.sqrt(1 - beta2**step) / (1 - beta1**step)))


def rmsprop_step(step: int, grad_factor: float, lr: float, beta1: float, beta2: float, eps: float, decay: float) -> Any:
    return adam.Step(grad_factor, 1 - lr * decay, lr, eps, beta1, 1 - beta1, beta2, 1 - beta2)


def _sgd_step(step: int, rate: float) -> Any:
    return descent.SgdStep(rate)


def _adagrad_step(
    step: int, grad_factor: float, lr: float, lr_decay: float, decay: float, eps: float, initial: float
) -> Any:
    rate = lr / (1 + (step - 1) * lr_decay)
    return descent.AdagradStep(grad_factor, 1 - rate * decay, rate, eps, initial)


def _ftrl_step(step: int, grad_factor: float, lr: float, l1: float, l2: float, beta: float, initial: float) -> Any:
    return descent.FtrlStep(grad_factor, lr, lr * l1, beta + lr * l2, initial)


def _are_all(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype], shapes: list[Any], device: torch.device) -> bool:
    dtype = tensors[0].dtype
    found = [each.shape for each in tensors if each.dtype is dtype and each.device == device]
    return dtype in dtypes and found == shapes


def _check(name: str, updates: Updates, is_rowwise: bool) -> None:
    """A kernel takes a table's size for that of the others, so a mismatch must stop here."""
    weights, state, ids, grads, row_keys, *_ = updates
    shapes, device, wide = [each.shape for each in weights], weights[0].device, accumulator_dtype(weights[0].dtype)
    counts = [each.numel() for each in ids]
    state_shapes = [(shape[0], 1) for shape in shapes] if is_rowwise else shapes
    if not (
        all(len(shape) == 2 and shape[1] for shape in shapes)
        and all(counts)
        and _are_all(weights, FLOAT_DTYPES, shapes, device)
        and all(_are_all(each, [wide], state_shapes, device) for each in state)
        and _are_all(ids, ID_DTYPES, [(count,) for count in counts], device)
        and _are_all(grads, FLOAT_DTYPES, [(n, shape[1]) for n, shape in zip(counts, shapes, strict=True)], device)
        and (row_keys is None or _are_all(row_keys, [torch.int64], [(shape[0],) for shape in shapes], device))
    ):
        tables = zip(weights, *state, ids, grads, strict=True)
        given = "; ".join(", ".join(f"{x.dtype}{list(x.shape)} on {x.device}" for x in table) for table in tables)
        raise RuntimeError(f"{name}: a weight, its state, the ids and their gradients do not fit each other: {given}")
    if any(not each.is_contiguous() and is_expanded(each) for tensors in (weights, *state) for each in tensors):
        raise RuntimeError(f"{name}: more than one element of a tensor to update refers to one memory location")


def _define(
    name: str,
    update: Callable[[Updates], None],
    numbers_of: Callable[..., Any],
    states: int,
    *,
    is_rowwise: bool = False,
) -> Any:
    def run(
        weights: list[Tensor], state: list[Tensor], ids: list[Tensor], grads: list[Tensor], row_keys: list[Tensor],
        steps: list[int], settings: list[float],
    ) -> None:  # fmt: skip
        count, by_step = len(weights), {step: numbers_of(step, *settings) for step in set(steps)}
        if not count or (len(state), len(steps)) != (states * count, count):
            raise RuntimeError(f"{name}: each of at least one table needs a step and {states} tensors of state")
        by_name = [state[start : start + count] for start in range(0, len(state), count)]
        updates = Updates(weights, by_name, ids, grads, row_keys or None, steps, [by_step[step] for step in steps])
        _check(name, updates, is_rowwise)
        torch.autograd.graph.increment_version([*weights, *state])
        update(updates)

    return define(
        f"{name}(Tensor(a!)[] weights, Tensor(b!)[] state, Tensor[] ids, Tensor[] grads, Tensor[] row_keys, "
        "int[] steps, float[] settings) -> ()",
        run=run,
        fake=lambda *_: None,
        reads_back=True,
    )


adam_rows_ = _define("adam_rows_", partial(adam.update_rows, adam.sparse_adam), adam_step, 2)
async_adam_rows_ = _define("async_adam_rows_", partial(adam.update_rows, adam.async_adam), adam_step, 2)
async_rmsprop_rows_ = _define("async_rmsprop_rows_", partial(adam.update_rows, adam.async_rmsprop), rmsprop_step, 2)
sgd_rows_ = _define("sgd_rows_", descent.sgd_rows, _sgd_step, 0)
adagrad_rows_ = _define("adagrad_rows_", partial(descent.adagrad_rows, False), _adagrad_step, 1)
rowwise_adagrad_rows_ = _define(
    "rowwise_adagrad_rows_", partial(descent.adagrad_rows, True), _adagrad_step, 1, is_rowwise=True
)
ftrl_rows_ = _define("ftrl_rows_", descent.ftrl_rows, _ftrl_step, 2)
