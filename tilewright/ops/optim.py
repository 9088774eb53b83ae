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
from tilewright.kernels.dense.optim import Scaling, Setting, adam_update, sgd_update
from tilewright.kernels.shared.batches import Slot, passes
from tilewright.ops.checks import FLOAT_DTYPES, NARROW_DTYPES
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec


def _checked_slots(name: str, lists: Sequence[Sequence[Spec]], masters: Sequence[Spec], scaling: Scaling) -> list[Slot]:
    """`lists` are the parameters, the gradients and the state. A kernel takes a parameter's size for theirs too."""
    params = lists[0]
    if any(len(tensors) != len(params) for tensors in lists):
        raise RuntimeError(f"{name}: expected a gradient and state for each of the {len(params)} parameters")
    slots = list(zip(*lists, strict=True))
    narrow = [number for number, param in enumerate(params) if param.dtype in NARROW_DTYPES]
    if len(masters) != len(narrow) or any(master.dtype != torch.float32 for master in masters):
        raise RuntimeError(f"{name}: expected a float32 master weight for each of the {len(narrow)} 16-bit parameters")
    for number, master in zip(narrow, masters, strict=True):
        slots[number] += (master,)
    for param, grad, *state in slots:
        for tensor in (param, grad, *state):
            if tensor.shape != param.shape:
                shapes = f"{list(param.shape)}, but its gradient or state has {list(tensor.shape)}"
                raise RuntimeError(f"{name}: a parameter has shape {shapes}")
            if tensor.dtype not in FLOAT_DTYPES:
                raise NotImplementedError(f"{name}: expected float32, bfloat16, float16 or float64, not {tensor.dtype}")
            if (tensor is not grad or scaling.grad_scale_ptr is not None) and tensor.numel() and is_expanded(tensor):
                raise RuntimeError(
                    f"{name}: more than one element of a tensor to update refers to a single memory location"
                )
    return slots


def _check_scalars(name: str, *scalars: Tensor | Spec | None) -> None:
    for scalar in scalars:
        if scalar is not None and scalar.numel() != 1:
            raise RuntimeError(f"{name}: a step count or setting must have one element, not {scalar.numel()}")


def _scaling(param: Tensor, *scalars: Tensor | None) -> Any:
    return Scaling(*[scalar if scalar is None else scalar.to(param.device) for scalar in scalars])  # type: ignore[arg-type]


def _setting(param: Tensor, tensor: Any, number: Any) -> Setting:
    """Reading a CPU tensor does not make the host wait for a GPU."""
    if tensor is not None and tensor.is_cpu and not param.is_cpu:
        tensor, number = None, float(tensor)
    return Setting(tensor if tensor is None else tensor.to(param.device), number)


# Each plan updates the parameters at the positions `members`, on the device of the `first` of them.


@planned
def _plan_sgd(
    plan: Plan, first: Spec, members: Sequence[int], lists: Sequence[Sequence[Spec]], masters: Sequence[Spec],
    scaling: Scaling, settings: tuple[Setting, Scalar, Scalar, Scalar | None, bool, bool],
) -> None:  # fmt: skip
    slots = _checked_slots("SGD", lists, masters, scaling)
    sgd_update(plan, [slots[member] for member in members], scaling, *settings)


@planned
def _plan_adam(
    plan: Plan, first: Spec, members: Sequence[int], lists: Sequence[Sequence[Spec]], masters: Sequence[Spec],
    steps: Sequence[Spec], scaling: Scaling,
    settings: tuple[Setting, Setting, Setting, Scalar, Scalar | None, bool, bool],
) -> None:  # fmt: skip
    slots = _checked_slots("Adam", lists, masters, scaling)
    if len(steps) != len(slots):
        raise RuntimeError(f"Adam: expected a step count for each of the {len(slots)} parameters")
    _check_scalars("Adam", *steps)
    adam_update(plan, [slots[member] for member in members], [steps[member] for member in members], scaling, *settings)


def _run_sgd(
    params: list[Tensor], grads: list[Tensor], buffers: list[Tensor], masters: list[Tensor],
    lr_tensor: Tensor | None, lr: float, momentum: float, dampening: float, weight_decay: float,
    nesterov: bool, maximize: bool, grad_scale: Tensor | None, found_inf: Tensor | None,
) -> None:  # fmt: skip
    _check_scalars("SGD", lr_tensor, grad_scale, found_inf)
    torch.autograd.graph.increment_version(params + buffers + masters + ([] if grad_scale is None else grads))
    lists = (params, grads, buffers) if momentum else (params, grads)
    for members in passes(params):
        first = params[members[0]]
        settings = _setting(first, lr_tensor, lr), momentum, 1 - dampening, weight_decay or None, nesterov, maximize
        _plan_sgd(first, members, lists, masters, _scaling(first, grad_scale, found_inf), settings)


def _run_adam(
    params: list[Tensor], grads: list[Tensor], exp_avgs: list[Tensor], exp_avg_sqs: list[Tensor],
    max_exp_avg_sqs: list[Tensor], steps: list[Tensor], masters: list[Tensor],
    lr_tensor: Tensor | None, beta1_tensor: Tensor | None, beta2_tensor: Tensor | None,
    lr: float, beta1: float, beta2: float, eps: float, weight_decay: float,
    decoupled: bool, maximize: bool, grad_scale: Tensor | None, found_inf: Tensor | None,
) -> None:  # fmt: skip
    _check_scalars("Adam", lr_tensor, beta1_tensor, beta2_tensor, grad_scale, found_inf)
    state = exp_avgs + exp_avg_sqs + max_exp_avg_sqs + steps + masters
    torch.autograd.graph.increment_version(params + state + ([] if grad_scale is None else grads))
    lists = (params, grads, exp_avgs, exp_avg_sqs, *([max_exp_avg_sqs] if max_exp_avg_sqs else []))
    for members in passes(params):
        first = params[members[0]]
        rates = [_setting(first, *each) for each in ((lr_tensor, lr), (beta1_tensor, beta1), (beta2_tensor, beta2))]
        settings = *rates, eps, weight_decay or None, decoupled, maximize
        _plan_adam(first, members, lists, masters, steps, _scaling(first, grad_scale, found_inf), settings)


sgd_ = define(
    "sgd_(Tensor(a!)[] params, Tensor(b!)[] grads, Tensor(c!)[] momentum_buffers, Tensor(d!)[] masters, "
    "Tensor? lr_tensor, float lr, float momentum, float dampening, float weight_decay, bool nesterov, bool maximize, "
    "Tensor? grad_scale, Tensor? found_inf) -> ()",
    run=_run_sgd,
    fake=lambda *_: None,
)
adam_ = define(
    "adam_(Tensor(a!)[] params, Tensor(b!)[] grads, Tensor(c!)[] exp_avgs, Tensor(d!)[] exp_avg_sqs, "
    "Tensor(e!)[] max_exp_avg_sqs, Tensor(f!)[] steps, Tensor(g!)[] masters, "
    "Tensor? lr_tensor, Tensor? beta1_tensor, Tensor? beta2_tensor, "
    "float lr, float beta1, float beta2, float eps, float weight_decay, bool decoupled, bool maximize, "
    "Tensor? grad_scale, Tensor? found_inf) -> ()",
    run=_run_adam,
    fake=lambda *_: None,
)
