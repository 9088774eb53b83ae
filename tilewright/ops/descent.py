"""The operators under SGD, Adagrad and FTRL for sparse gradients. Each updates the touched rows of one table in place.

All tensors but `ids` are matrices. `numbers` are the fields of the kernel's step, after its salt.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.common.tensors import is_expanded
from tilewright.kernels.shared.segments import id_error
from tilewright.kernels.tables import descent
from tilewright.kernels.tables.rows import salt_of
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.checks import check_floats
from tilewright.ops.library import define


def _check(name: str, weight: Tensor, state: Sequence[Tensor], ids: Tensor, grads: Tensor, keys: Tensor | None) -> None:
    """A kernel takes the table's size for that of the others, so a mismatch must stop here."""
    check_floats(name, weight=weight)
    check_floats(name, grads=grads)
    shapes = [weight.shape, *([(len(weight), 1)] if name == "sparse_adagrad_" else [])]
    if (
        weight.ndim != 2
        or ids.dtype not in (torch.int32, torch.int64)
        or (*ids.shape, weight.shape[1]) != grads.shape
        or any(each.shape not in shapes or each.dtype != accumulator_dtype(weight.dtype) for each in state)
        or (keys is not None and (keys.shape != weight.shape[:1] or keys.dtype != torch.int64))
    ):
        given = ", ".join(f"{each.dtype}{list(each.shape)}" for each in (weight, *state, ids, grads))
        raise RuntimeError(f"{name}: the weight, its state, the ids and their gradients do not fit each other: {given}")
    if any(map(is_expanded, (weight, *state))):
        raise RuntimeError(f"{name}: more than one element of a tensor to update refers to one memory location")


def _run(
    name: str, update: Callable[..., None], step_type: Any, weight: Tensor, state: Sequence[Tensor], ids: Tensor,
    grads: Tensor, row_keys: Tensor | None, step: int, numbers: Sequence[float],
) -> None:  # fmt: skip
    _check(name, weight, state, ids, grads, row_keys)
    if grads.numel():
        torch.autograd.graph.increment_version(tables := [weight, *state])
        try:
            update(tables, ids, grads, row_keys, step_type(salt_of(step), *map(float, numbers)))
        except KernelAssertionError:
            raise id_error(ids, len(weight)) from None


def _define(name: str, update: Callable[..., None], step_type: Any) -> Any:
    return define(
        f"{name}(Tensor(a!) weight, Tensor(b!)[] state, Tensor ids, Tensor grads, Tensor? row_keys, SymInt step, "
        "float[] numbers) -> ()",
        run=partial(_run, name, update, step_type),
        fake=lambda *_: None,
        reads_back=True,
    )


sgd_rows_ = _define("sparse_sgd_", descent.sgd_rows, descent.SgdStep)
adagrad_rows_ = _define("sparse_adagrad_", descent.adagrad_rows, descent.AdagradStep)
ftrl_rows_ = _define("sparse_ftrl_", descent.ftrl_rows, descent.FtrlStep)
