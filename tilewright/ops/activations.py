"""Activations, alone and fused with a bias or a gate."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.kernels.shared.activations import ACTIVATIONS, READ_THEIR_INPUT, SOFTPLUS_THRESHOLD
from tilewright.ops.checks import (
    as_float,
    autocast,
    autocast_dtype,
    check_activation,
    check_beside,
    check_floats,
    widened_on_gpu,
)
from tilewright.ops.elementwise import PLAIN, activate, gated
from tilewright.ops.inplace import can_overwrite, overwrite
from tilewright.ops.softplus import general_softplus

_SOFTPLUS_THRESHOLD = SOFTPLUS_THRESHOLD.value
_DEFAULT_PARAMETERS = {name: activation.parameter for name, activation in ACTIVATIONS.items()}


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.relu`."""
    return _unary("relu", "relu", input, inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.relu6`."""
    return _unary("relu6", "relu6", input, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.leaky_relu`."""
    return _unary(
        "leaky_relu", "leaky_relu", input, inplace, _parameter("leaky_relu", "negative_slope", negative_slope)
    )


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.elu`."""
    return _unary("elu", "elu", input, inplace, _parameter("elu", "alpha", alpha))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`torch.nn.functional.gelu`."""
    return _unary("gelu", _gelu_form("gelu", approximate), input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.silu`."""
    return _unary("silu", "silu", input, inplace)


def sigmoid(input: Tensor) -> Tensor:
    """`torch.nn.functional.sigmoid`."""
    return _unary("sigmoid", "sigmoid", input)


def tanh(input: Tensor) -> Tensor:
    """`torch.nn.functional.tanh`."""
    return _unary("tanh", "tanh", input)


def quick_gelu(input: Tensor) -> Tensor:
    """`input * sigmoid(1.702 * input)`, the GELU of CLIP."""
    return _unary("quick_gelu", "quick_gelu", input)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.hardsigmoid`."""
    return _unary("hardsigmoid", "hardsigmoid", input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.hardswish`."""
    return _unary("hardswish", "hardswish", input, inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.mish`."""
    return _unary("mish", "mish", input, inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`torch.nn.functional.softplus`."""
    check_floats("softplus", input=input)
    beta, threshold = as_float("softplus", "beta", beta), as_float("softplus", "threshold", threshold)
    if beta == 1 and threshold == _SOFTPLUS_THRESHOLD:
        return PLAIN["softplus"](widened_on_gpu(input))
    return general_softplus(widened_on_gpu(input), None, None, beta, threshold)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, with broadcasting and type promotion. Backward keeps only the two inputs."""
    return _gate("swiglu", "silu", gate, up)


def geglu(gate: Tensor, up: Tensor, *, approximate: str = "none") -> Tensor:
    """`gelu(gate, approximate) * up`, with broadcasting and type promotion. Backward keeps only the two inputs."""
    return _gate("geglu", _gelu_form("geglu", approximate), gate, up)


def bias_act(x: Tensor, bias: Tensor | None, activation: str | None, *, residual: Tensor | None = None) -> Tensor:
    """`activation(x + bias + residual)`, with broadcasting and type promotion.

    Under autocast the bias takes the dtype of a 16-bit `x`, as it would inside the layer that made `x`.
    """
    check_floats("bias_act", x=x)
    for name, tensor in (("bias", bias), ("residual", residual)):
        if tensor is not None:
            check_beside("bias_act", name, tensor, "x", x)
    check_activation("bias_act", activation)
    if x.dtype == autocast_dtype(x):
        bias = autocast(bias, x.dtype)
    return activate(x, bias, residual, activation, 0.0 if activation is None else _DEFAULT_PARAMETERS[activation])


def _unary(function: str, activation: str, x: Tensor, inplace: bool = False, parameter: float | None = None) -> Tensor:
    """Without a `parameter`, the activation takes its default one."""
    if not inplace and parameter is None:
        try:
            return PLAIN[activation](x)
        except RuntimeError:
            # The operator refuses all that this check does. Checking first would add a tenth to a small call.
            check_floats(function, input=x)
            raise
    check_floats(function, input=x)
    if not inplace:
        return activate(x, None, None, activation, parameter)
    if can_overwrite(x):
        return overwrite(x, activation, parameter)
    # An exported program may be trained, whatever the mode in which it was traced.
    is_saved = activation in READ_THEIR_INPUT and (
        torch.compiler.is_exporting() or (x.requires_grad and torch.is_grad_enabled())
    )
    return x.copy_(_unary(function, activation, x.clone() if is_saved else x, False, parameter))


def _parameter(activation: str, name: str, value: float) -> float | None:
    """None for the default."""
    if not isinstance(value, int | float) and not hasattr(value, "__float__"):
        raise TypeError(f"{activation}: {name} must be a number, not {type(value).__name__}")
    return None if value == _DEFAULT_PARAMETERS[activation] else float(value)


def _gate(function: str, activation: str, gate: Tensor, up: Tensor) -> Tensor:
    check_floats(function, gate=gate)
    check_beside(function, "up", up, "gate", gate)
    return gated(gate, up, activation, 0.0)


def _gelu_form(function: str, approximate: str) -> str:
    if not isinstance(approximate, str):
        raise TypeError(f"{function}: approximate must be a str, not {type(approximate).__name__}")
    if approximate not in ("none", "tanh"):
        raise RuntimeError(f"{function}: approximate must be 'none' or 'tanh', not {approximate!r}")
    return "gelu" if approximate == "none" else "gelu_tanh"
