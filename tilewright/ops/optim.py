"""The operators under the dense optimizers. Each updates lists of tensors in place.

A hyperparameter's `_tensor` argument, when given, replaces its number. The step is skipped if `found_inf` is not zero.
Gradients are written only to divide them by `grad_scale`. `masters` has a float32 weight for each 16-bit parameter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.common.tensors import is_expanded
from tilewright.kernels.dense.optim.batches import Slot
from tilewright.kernels.dense.optim.launcher import adam_update, sgd_update
from tilewright.ops.checks import FLOAT_DTYPES, NARROW_DTYPES
from tilewright.ops.library import define


def _checked_slots(
    name: str, params: Sequence[Tensor], masters: Sequence[Tensor], *others: Sequence[Tensor]
) -> list[Slot]:
    """A kernel takes the parameter's size for that of its gradient and state, so a mismatch must stop here."""
    if any(len(tensors) != len(params) for tensors in others):
        raise RuntimeError(f"{name}: expected a gradient and state for each of the {len(params)} parameters")
    slots = list(zip(params, *others, strict=True))
    narrow = [number for number, param in enumerate(params) if param.dtype in NARROW_DTYPES]
    if len(masters) != len(narrow) or any(master.dtype != torch.float32 for master in masters):
        raise RuntimeError(f"{name}: expected a float32 master weight for each of the {len(narrow)} 16-bit parameters")
    for number, master in zip(narrow, masters, strict=True):
        slots[number] += (master,)
    for slot in slots:
        shape = slot[0].shape
        for position, tensor in enumerate(slot):
            if tensor.shape != shape:
                raise RuntimeError(
                    f"{name}: a parameter has shape {list(shape)}, but its gradient or state has {list(tensor.shape)}"
                )
            if tensor.dtype not in FLOAT_DTYPES:
                raise NotImplementedError(f"{name}: expected float32, bfloat16, float16 or float64, not {tensor.dtype}")
            if position != 1 and not tensor.is_contiguous():
                _check_writable(name, tensor)
    return slots


def _check_writable(name: str, tensor: Tensor) -> None:
    if is_expanded(tensor):
        raise RuntimeError(f"{name}: more than one element of a tensor to update refers to a single memory location")


def _unscaled(name: str, grads: list[Tensor], grad_scale: Tensor | None) -> list[Tensor]:
    """The gradients that the step writes."""
    if grad_scale is None:
        return []
    for grad in grads:
        _check_writable(name, grad)
    return grads


def _check_scalars(name: str, *scalars: Tensor | None) -> None:
    for scalar in scalars:
        if scalar is not None and scalar.numel() != 1:
            raise RuntimeError(f"{name}: a step count or setting must have one element, not {scalar.numel()}")


def _run_sgd(
    params: list[Tensor],
    grads: list[Tensor],
    momentum_buffers: list[Tensor],
    masters: list[Tensor],
    lr_tensor: Tensor | None,
    lr: float,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    slots = _checked_slots("SGD", params, masters, grads, *([momentum_buffers] if momentum else []))
    _check_scalars("SGD", lr_tensor, grad_scale, found_inf)
    torch.autograd.graph.increment_version(params + momentum_buffers + masters + _unscaled("SGD", grads, grad_scale))
    sgd_update(
        slots,
        lr=lr if lr_tensor is None else lr_tensor,
        momentum=momentum,
        dampening=dampening,
        weight_decay=weight_decay,
        nesterov=nesterov,
        maximize=maximize,
        grad_scale=grad_scale,
        found_inf=found_inf,
    )


def _run_adam(
    params: list[Tensor],
    grads: list[Tensor],
    exp_avgs: list[Tensor],
    exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor],
    steps: list[Tensor],
    masters: list[Tensor],
    lr_tensor: Tensor | None,
    beta1_tensor: Tensor | None,
    beta2_tensor: Tensor | None,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    slots = _checked_slots(
        "Adam", params, masters, grads, exp_avgs, exp_avg_sqs, *([max_exp_avg_sqs] if max_exp_avg_sqs else [])
    )
    if len(steps) != len(params):
        raise RuntimeError(f"Adam: expected a step count for each of the {len(params)} parameters")
    _check_scalars("Adam", *steps, lr_tensor, beta1_tensor, beta2_tensor, grad_scale, found_inf)
    state = exp_avgs + exp_avg_sqs + max_exp_avg_sqs + steps + masters
    torch.autograd.graph.increment_version(params + state + _unscaled("Adam", grads, grad_scale))
    adam_update(
        slots,
        steps,
        lr=lr if lr_tensor is None else lr_tensor,
        beta1=beta1 if beta1_tensor is None else beta1_tensor,
        beta2=beta2 if beta2_tensor is None else beta2_tensor,
        eps=eps,
        weight_decay=weight_decay,
        decoupled=decoupled,
        maximize=maximize,
        grad_scale=grad_scale,
        found_inf=found_inf,
    )


def _no_result(*_: Any) -> None:
    return None


sgd_ = define(
    "sgd_(Tensor(a!)[] params, Tensor(b!)[] grads, Tensor(c!)[] momentum_buffers, Tensor(d!)[] masters, "
    "Tensor? lr_tensor, float lr, float momentum, float dampening, float weight_decay, bool nesterov, bool maximize, "
    "Tensor? grad_scale, Tensor? found_inf) -> ()",
    run=_run_sgd,
    fake=_no_result,
)
adam_ = define(
    "adam_(Tensor(a!)[] params, Tensor(b!)[] grads, Tensor(c!)[] exp_avgs, Tensor(d!)[] exp_avg_sqs, "
    "Tensor(e!)[] max_exp_avg_sqs, Tensor(f!)[] steps, Tensor(g!)[] masters, "
    "Tensor? lr_tensor, Tensor? beta1_tensor, Tensor? beta2_tensor, "
    "float lr, float beta1, float beta2, float eps, float weight_decay, bool decoupled, bool maximize, "
    "Tensor? grad_scale, Tensor? found_inf) -> ()",
    run=_run_adam,
    fake=_no_result,
)
