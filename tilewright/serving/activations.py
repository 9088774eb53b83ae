"""Activations and softmax."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor

from tilewright.kernels.dense.elementwise import activated, activated_backward, map_into
from tilewright.kernels.dense.softmax import softmax_backward, softmax_forward
from tilewright.kernels.shared.activations import ACTIVATIONS, SOFTPLUS_THRESHOLD
from tilewright.ops.broadcasting import empty_result
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.serving.registry import is_dense, require, require_floats, require_size, require_valid, serves

# These wait for memory, on either side.
_CHEAP = ("relu", "relu6", "leaky_relu", "hardswish", "hardsigmoid")
# Where layouts disagree, the result follows the gradient's, but in these that of the saved tensor.
_FOLLOW_THE_SAVED = ("relu", "leaky_relu")
_GELUS = {"none": "gelu", "tanh": "gelu_tanh"}
_OTHER_SETTINGS = "settings that we have no kernel for"


def _check(name: str, x: Tensor, grad: Tensor | None = None, parameter: Any = 0.0) -> float:
    require_size("cheap activation" if name in _CHEAP else "costly activation", x.numel())
    require_floats(x, grad)
    require(type(parameter) in (int, float), _OTHER_SETTINGS)
    return float(parameter)


def _forward(name: str, x: Tensor, parameter: Any = 0.0) -> Tensor:
    return _activate(x, name, _check(name, x, None, parameter), False)


def _in_place(name: str, x: Tensor) -> Tensor:
    parameter = _check(name, x)
    require(is_dense(x), "in place on a strided view")
    _activate(x, name, parameter, True)
    return x


def _backward(name: str, grad: Tensor, saved: Tensor, parameter: Any = 0.0) -> Tensor:
    return _differentiate(grad, saved, name, _check(name, saved, grad, parameter))


@planned
def _activate(plan: Plan, x: Spec, name: str, parameter: float, in_place: bool) -> Spec | None:
    out = x if in_place else empty_result(plan, [x])
    map_into(plan, (out,), activated, (x,), ACTIVATIONS[name], parameter)
    return None if in_place else out


@planned
def _differentiate(plan: Plan, grad: Spec, saved: Spec, name: str, parameter: float) -> Spec:
    out = empty_result(plan, [saved, grad] if name in _FOLLOW_THE_SAVED else [grad, saved])
    map_into(plan, (out,), activated_backward, (grad, saved), ACTIVATIONS[name], parameter)
    return out


for _name in ("silu", "mish", "sigmoid", "tanh", "hardswish", "hardsigmoid"):
    serves(_name)(partial(_forward, _name))
    serves(f"{_name}_backward")(partial(_backward, _name))
for _name in ("silu", "mish"):
    serves(f"{_name}_")(partial(_in_place, _name))
serves("relu")(partial(_forward, "relu"))


@serves("threshold_backward")
def relu_backward(grad: Tensor, saved: Tensor, threshold: Any) -> Tensor:
    require(threshold == 0, _OTHER_SETTINGS)
    return _backward("relu", grad, saved)


@serves("hardtanh")
def relu6(x: Tensor, low: Any = -1, high: Any = 1) -> Tensor:
    require((low, high) == (0, 6), _OTHER_SETTINGS)
    return _forward("relu6", x)


@serves("hardtanh_backward")
def relu6_backward(grad: Tensor, x: Tensor, low: Any, high: Any) -> Tensor:
    require((low, high) == (0, 6), _OTHER_SETTINGS)
    return _backward("relu6", grad, x)


@serves("leaky_relu")
def leaky_relu(x: Tensor, slope: Any = 0.01) -> Tensor:
    return _forward("leaky_relu", x, slope)


@serves("leaky_relu_backward")
def leaky_relu_backward(grad: Tensor, saved: Tensor, slope: Any, is_result: bool) -> Tensor:
    require(type(slope) in (int, float) and (slope >= 0 or not is_result), _OTHER_SETTINGS)
    return _backward("leaky_relu", grad, saved, slope)


@serves("gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require_valid(approximate in _GELUS)
    return _forward(_GELUS[approximate], x)


@serves("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, *, approximate: str = "none") -> Tensor:
    require_valid(approximate in _GELUS)
    return _backward(_GELUS[approximate], grad, x)


@serves("elu")
def elu(x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Tensor:
    require(scale == input_scale == 1, _OTHER_SETTINGS)
    return _forward("elu", x, alpha)


@serves("elu_backward")
def elu_backward(grad: Tensor, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Tensor) -> Tensor:
    require(scale == input_scale == 1 and not is_result, _OTHER_SETTINGS)
    return _backward("elu", grad, x, alpha)


@serves("softplus")
def softplus(x: Tensor, beta: Any = 1, threshold: Any = 20) -> Tensor:
    require((beta, threshold) == (1, SOFTPLUS_THRESHOLD.value), _OTHER_SETTINGS)
    return _forward("softplus", x)


@serves("softplus_backward")
def softplus_backward(grad: Tensor, x: Tensor, beta: Any, threshold: Any) -> Tensor:
    require((beta, threshold) == (1, SOFTPLUS_THRESHOLD.value), _OTHER_SETTINGS)
    return _backward("softplus", grad, x)


def _softmax(log: bool, x: Tensor, dim: int, widens: bool) -> Tensor:
    require_size("softmax", x.numel())
    require_floats(x)
    require_valid(-x.dim() <= dim < x.dim() and not widens)
    return softmax_forward(x, dim % x.dim(), log, x.dtype)


def _softmax_backward(log: bool, grad: Tensor, y: Tensor, dim: int, dtype: Any) -> Tensor:
    require_size("softmax", y.numel())
    require_floats(y, grad)
    require_valid(-y.dim() <= dim < y.dim() and grad.shape == y.shape and dtype == y.dtype)
    return softmax_backward(grad, y, dim % y.dim(), log, dtype)


for _name in ("softmax", "log_softmax"):
    serves(f"_{_name}")(partial(_softmax, _name == "log_softmax"))
    serves(f"_{_name}_backward_data")(partial(_softmax_backward, _name == "log_softmax"))
