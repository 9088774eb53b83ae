"""Launch the optimizer kernels. The slot of a 16-bit parameter ends with its master weight."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.kernels.dense.optim.batches import Slot, batches, padded
from tilewright.kernels.dense.optim.kernels import COEFFICIENTS, adam_advance_kernel, adam_kernel, sgd_kernel
from tilewright.kernels.shared.sizes import accumulator_dtype
from tilewright.runtime.launch import launch


def _beside(param: Tensor, scalar: Tensor | None) -> Tensor | None:
    return None if scalar is None else scalar.to(param.device)


def _setting(param: Tensor, setting: float | Tensor) -> tuple[Tensor | None, float]:
    """A hyperparameter as a pointer or else a number. Reading a CPU tensor does not make the host wait for a GPU."""
    if not isinstance(setting, Tensor):
        return None, setting
    return (None, float(setting)) if setting.is_cpu and not param.is_cpu else (setting.to(param.device), 0.0)


def sgd_update(
    slots: Sequence[Slot],
    *,
    lr: float | Tensor,
    momentum: float,
    dampening: float,
    weight_decay: float,
    nesterov: bool,
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    """A slot is a parameter, its gradient and, with momentum, its buffer."""
    for batch in batches(slots):
        param = slots[batch.members[0]][0]
        launch(
            sgd_kernel,
            (batch.programs,),
            *batch.arguments,
            _beside(param, grad_scale),
            _beside(param, found_inf),
            *_setting(param, lr),
            momentum,
            1 - dampening,
            weight_decay,
            weight_decay != 0,
            nesterov,
            maximize,
            num_warps=batch.num_warps,
        )


def adam_update(
    slots: Sequence[Slot],
    steps: Sequence[Tensor],
    *,
    lr: float | Tensor,
    beta1: float | Tensor,
    beta2: float | Tensor,
    eps: float,
    weight_decay: float,
    decoupled: bool,
    maximize: bool,
    grad_scale: Tensor | None,
    found_inf: Tensor | None,
) -> None:
    """A slot is a parameter, its gradient, its two moments and, for AMSGrad, the largest second moment."""
    for batch in batches(slots, [step.dtype for step in steps]):
        param = slots[batch.members[0]][0]
        skip = _beside(param, found_inf)
        table = torch.empty(
            (batch.capacity, COEFFICIENTS.value), dtype=accumulator_dtype(param.dtype), device=param.device
        )
        pointers, numbers = zip(*[_setting(param, setting) for setting in (lr, beta1, beta2)], strict=True)
        launch(
            adam_advance_kernel,
            (len(batch.members),),
            table,
            padded([steps[number] for number in batch.members], batch.capacity),
            skip,
            *pointers,
            *numbers,
            weight_decay if decoupled else 0.0,
            num_warps=1,
        )
        launch(
            adam_kernel,
            (batch.programs,),
            *batch.arguments,
            _beside(param, grad_scale),
            skip,
            table,
            eps,
            weight_decay,
            weight_decay != 0 and not decoupled,
            maximize,
            num_warps=batch.num_warps,
        )
