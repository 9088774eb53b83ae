"""One step of sparse Adam on one table, as a public operator."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.common.tensors import is_expanded
from tilewright.kernels.tables import adam
from tilewright.kernels.tables.rows import Updates
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.checks import check_floats, device_mismatch, is_integer
from tilewright.ops.library import define
from tilewright.ops.row_updates import adam_step

_NAME = "sparse_adam_"


def sparse_adam_(
    weight: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    ids: Tensor,
    grads: Tensor,
    *,
    step: int | Tensor,
    lr: float | Tensor = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    maximize: bool = False,
) -> None:
    """One step of `torch.optim.SparseAdam`, in place, on the rows of `weight` that `ids` names.

    `grads` has a row for each id, and those of a repeated id are summed. `step` counts from 1. The moments are float32,
    or float64 for a float64 table. `weight_decay` is decoupled. A 16-bit table is rounded stochastically.
    """
    _check_tensors(weight, exp_avg, exp_avg_sq, ids, grads)
    if not isinstance(step, Tensor) and not is_integer(step):
        raise TypeError(f"{_NAME}: step must be an int or a Tensor, not {type(step).__name__}")
    if torch.compiler.is_compiling() and not isinstance(lr, Tensor):
        # The compiler would fix the value of a float argument. A factor of a tensor stays an input of the graph.
        lr = torch.ones((), dtype=torch.float64, device="cpu") * lr
    beta1, beta2 = betas
    with torch.no_grad():
        _sparse_adam(
            weight,
            exp_avg,
            exp_avg_sq,
            ids,
            grads,
            *((step, 0) if isinstance(step, Tensor) else (None, step)),
            *((lr, 0.0) if isinstance(lr, Tensor) else (None, lr)),
            beta1,
            beta2,
            eps,
            weight_decay,
            -1.0 if maximize else 1.0,
        )


def _check_tensors(weight: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, ids: Tensor, grads: Tensor) -> None:
    """A kernel takes the table's size for that of its moments, so a mismatch must stop here."""
    check_floats(_NAME, weight=weight)
    check_floats(_NAME, exp_avg=exp_avg, exp_avg_sq=exp_avg_sq)
    check_floats(_NAME, grads=grads)
    if not isinstance(ids, Tensor):
        raise TypeError(f"{_NAME}: ids must be a Tensor, not {type(ids).__name__}")
    if ids.dtype not in (torch.int32, torch.int64) or ids.layout != torch.strided:
        raise RuntimeError(f"{_NAME}: ids must be a dense tensor of int32 or int64, not {ids.dtype} in {ids.layout}")
    if weight.dim() == 0:
        raise RuntimeError(f"{_NAME}: weight must have at least one dimension")
    if exp_avg.dtype != (wanted := accumulator_dtype(weight.dtype)):
        raise RuntimeError(f"{_NAME}: the moments of a {weight.dtype} table must be {wanted}, not {exp_avg.dtype}")
    shapes = {"exp_avg": weight.shape, "exp_avg_sq": weight.shape, "grads": ids.shape + weight.shape[1:]}
    for (name, shape), tensor in zip(shapes.items(), (exp_avg, exp_avg_sq, grads), strict=True):
        if tensor.shape != shape:
            raise RuntimeError(f"{_NAME}: {name} must have shape {list(shape)}, not {list(tensor.shape)}")
    for name, tensor in (("exp_avg", exp_avg), ("ids", ids), ("grads", grads)):
        if tensor.device != weight.device:
            raise device_mismatch(_NAME, "weight", weight, name, tensor)


def _check_writable(tables: tuple[Tensor, ...]) -> None:
    if len({table.data_ptr() for table in tables}) < len(tables):
        raise RuntimeError(f"{_NAME}: weight, exp_avg and exp_avg_sq must not share memory")
    for table in tables:
        if is_expanded(table):
            raise RuntimeError(f"{_NAME}: more than one element of a tensor to update refers to one memory location")


def _check_settings(step: float, lr: float, betas: tuple[float, float], eps: float, weight_decay: float) -> None:
    if not (step >= 1 and step % 1 == 0):
        raise ValueError(f"{_NAME}: step counts from 1 in whole numbers, but got {step}")
    if not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"{_NAME}: betas must be at least 0 and below 1, but got {betas}")
    for name, value in (("lr", lr), ("eps", eps), ("weight_decay", weight_decay)):
        if not value >= 0:
            raise ValueError(f"{_NAME}: {name} must be at least 0, but got {value}")


def _number(name: str, tensor: Tensor | None, number: float) -> float:
    if tensor is not None and tensor.numel() != 1:
        raise RuntimeError(f"{_NAME}: {name} must have one element, not {tensor.numel()}")
    return number if tensor is None else tensor.item()


def _run(
    weight: Tensor,
    exp_avg: Tensor,
    exp_avg_sq: Tensor,
    ids: Tensor,
    grads: Tensor,
    step_tensor: Tensor | None,
    step: int,
    lr_tensor: Tensor | None,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    grad_factor: float,
) -> None:
    """`step_tensor` and `lr_tensor`, when given, replace their numbers."""
    _check_tensors(weight, exp_avg, exp_avg_sq, ids, grads)
    count, lr = _number("step", step_tensor, step), _number("lr", lr_tensor, lr)
    _check_settings(count, lr, (beta1, beta2), eps, weight_decay)
    if not grads.numel():
        return
    tables = (weight, exp_avg, exp_avg_sq)
    if weight.numel():
        _check_writable(tables)
    torch.autograd.graph.increment_version(tables)
    numbers = adam_step(int(count), grad_factor, lr, beta1, beta2, eps, weight_decay)
    ids, grads = ids.reshape(-1), grads.reshape(ids.numel(), -1)
    rows, means, squares = matrices = [each.reshape(weight.shape[0], grads.shape[1]) for each in tables]
    updates = Updates([rows], [[means], [squares]], [ids], [grads], None, [int(count)], [numbers])
    adam.update_rows(adam.sparse_adam, updates)
    write_back(tables, matrices)


def write_back(tensors: Sequence[Tensor], reshaped: Sequence[Tensor]) -> None:
    """Where the strides allowed no view, what was written is a copy."""
    for tensor, written in zip(tensors, reshaped, strict=True):
        if written.data_ptr() != tensor.data_ptr():
            tensor.copy_(written.view(tensor.shape))


_sparse_adam = define(
    "sparse_adam_(Tensor(a!) weight, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, Tensor ids, Tensor grads, "
    "Tensor? step_tensor, SymInt step, Tensor? lr_tensor, float lr, float beta1, float beta2, float eps, "
    "float weight_decay, float grad_factor) -> ()",
    run=_run,
    fake=lambda *_: None,
    reads_back=True,
)
