"""What linear and conv share: a fused activation, and a 16-bit copy of the weight to compute with."""

from __future__ import annotations

from collections.abc import Callable

import torch

from tilewright.kernels.shared.activations import READ_THEIR_INPUT
from tilewright.ops.checks import autocast, autocast_dtype, check_activation, check_floats
from tilewright.ops.elementwise import activation_backward


def keeps_input(activation: str | None, *tensors: torch.Tensor | None) -> bool:
    """Whether forward should also store the activation's input, because backward is going to read it."""
    if activation not in READ_THEIR_INPUT or not torch.is_grad_enabled():
        return False
    return any(tensor is not None and tensor.requires_grad for tensor in tensors)


def saved_for_activation(
    activation: str | None, keep: bool, out: torch.Tensor, pre: torch.Tensor
) -> torch.Tensor | None:
    if activation in READ_THEIR_INPUT:
        return pre if keep else None
    return None if activation is None else out


def through_activation(
    activation: str | None,
    grad_out: torch.Tensor | None,
    grad_pre: torch.Tensor | None,
    saved: torch.Tensor | None,
    recompute: Callable[[], torch.Tensor],
) -> torch.Tensor:
    """The gradient of the activation's input. `grad_pre` arises in double backward."""
    if grad_out is None:
        assert grad_pre is not None
        return grad_pre
    if activation is not None:
        grad_out = activation_backward(grad_out, recompute() if saved is None else saved, activation)
    return grad_out if grad_pre is None or grad_pre.shape != grad_out.shape else grad_out + grad_pre


def operands(
    function: str, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, activation: str | None
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """The input, the weight's copy if it needs one, and the bias, as autocast wants them and checked."""
    x, copy = input, None
    if (dtype := autocast_dtype(input)) is not None:
        x, copy, bias = autocast(input, dtype), compute_copy(weight, dtype), autocast(bias, dtype)
    check_floats(function, input=x, weight=weight if copy is None else copy, bias=bias)
    if weight is None or copy is not None:
        check_floats(function, weight=weight)
    check_activation(function, activation)
    return x, copy, bias


def compute_copy(weight: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor | None:
    """Under autocast the weight itself receives the gradient, which is then never rounded to 16 bits."""
    if dtype is None or not isinstance(weight, torch.Tensor):
        return None
    # In every call, because nothing reveals a write through `.data` or by a fused optimizer.
    copy = autocast(weight.detach(), dtype)
    return None if copy.dtype == weight.dtype else copy
