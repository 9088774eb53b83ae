"""Each activation, its backward formula, and that formula's own derivative. Any kernel's epilogue can fuse them.

`value(x, p)` is the activation, where `p` is its one parameter, if it has any. `backward(grad, saved, p)` is the
gradient of x, where `saved` is x or the result, as the table at the end says. `curvature(saved, p)` is the
derivative of `backward(1, saved, p)`; piecewise linear activations have none.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.compiler.frontend import Kernel
from tilewright.kernels.shared import math

SQRT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)
# The tanh form of GELU is x * sigmoid(LINEAR * x + CUBIC * x^3).
GELU_LINEAR = tl.constexpr(1.5957691216057308)
GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
QUICK_GELU_RATE = tl.constexpr(1.702)
# From here on, mish's gate is 1 even in float64. Its exponential's square still fits float32.
MISH_SATURATED = tl.constexpr(40.0)
SOFTPLUS_THRESHOLD = tl.constexpr(20.0)


@triton.jit
def relu(x, p):
    return tl.where(x < 0, 0, x)


@triton.jit
def relu_backward(grad, y, p):
    return tl.where(y <= 0, 0, grad)


@triton.jit
def relu6(x, p):
    return tl.where(x < 0, 0, tl.where(x > 6, 6, x))


@triton.jit
def relu6_backward(grad, x, p):
    return tl.where((x <= 0) | (x >= 6), 0, grad)


@triton.jit
def leaky_relu(x, slope):
    return tl.where(x > 0, x, x * slope)


@triton.jit
def leaky_relu_backward(grad, x, slope):
    return tl.where(x > 0, grad, grad * slope)


@triton.jit
def gelu(x, p):
    return 0.5 * x * (1 + tl.erf(x * SQRT_HALF))


@triton.jit
def gelu_backward(grad, x, p):
    return grad * (0.5 * (1 + tl.erf(x * SQRT_HALF)) + x * NORMAL_PEAK * tl.exp(-0.5 * x * x))


@triton.jit
def gelu_curvature(x, p):
    return NORMAL_PEAK * tl.exp(-0.5 * x * x) * (2 - x * x)


@triton.jit
def _gelu_logit(x):
    return x * (x * x * GELU_CUBIC + GELU_LINEAR)


@triton.jit
def _gelu_gate(x):
    """The sigmoid in GELU's tanh form, its slope, and the slope of its argument.

    The first slope is not taken as gate * (1 - gate), whose rounding error the second would magnify.
    """
    decay = tl.exp(-tl.abs(_gelu_logit(x)))
    larger = 1 / (1 + decay)
    smaller = decay * larger
    return tl.where(x < 0, smaller, larger), smaller * larger, 3 * x * x * GELU_CUBIC + GELU_LINEAR


@triton.jit
def gelu_tanh(x, p):
    return x * math.sigmoid(_gelu_logit(x))


@triton.jit
def gelu_tanh_backward(grad, x, p):
    gate, slope, rise = _gelu_gate(x)
    return grad * (gate + x * slope * rise)


@triton.jit
def gelu_tanh_curvature(x, p):
    gate, slope, rise = _gelu_gate(x)
    return slope * (2 * rise + x * ((1 - 2 * gate) * rise * rise + 6 * x * GELU_CUBIC))


@triton.jit
def silu(x, p):
    return x / (1 + tl.exp(-x))


@triton.jit
def silu_backward(grad, x, p):
    gate = math.sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@triton.jit
def silu_curvature(x, p):
    gate = math.sigmoid(x)
    return gate * (1 - gate) * (2 + x * (1 - 2 * gate))


@triton.jit
def sigmoid(x, p):
    return math.sigmoid(x)


@triton.jit
def sigmoid_backward(grad, y, p):
    return grad * (1 - y) * y


@triton.jit
def sigmoid_curvature(y, p):
    return 1 - 2 * y


@triton.jit
def tanh(x, p):
    return math.tanh(x)


@triton.jit
def tanh_backward(grad, y, p):
    return grad * (1 - y * y)


@triton.jit
def tanh_curvature(y, p):
    return -2 * y


@triton.jit
def quick_gelu(x, p):
    return x / (1 + tl.exp(-x * QUICK_GELU_RATE))


@triton.jit
def quick_gelu_backward(grad, x, p):
    return silu_backward(grad, x * QUICK_GELU_RATE, p)


@triton.jit
def quick_gelu_curvature(x, p):
    return silu_curvature(x * QUICK_GELU_RATE, p) * QUICK_GELU_RATE


@triton.jit
def hardsigmoid(x, p):
    return relu6(x + 3, p) * (1 / 6)


@triton.jit
def hardsigmoid_backward(grad, x, p):
    # PyTorch rounds the slope to float32, in float64 too.
    return tl.where((x > -3) & (x < 3), grad * tl.full((), 1 / 6, tl.float32), 0)


@triton.jit
def hardswish(x, p):
    return x * hardsigmoid(x, p)


@triton.jit
def hardswish_backward(grad, x, p):
    return tl.where(x <= -3, 0, tl.where(x >= 3, grad, grad * (x * (1 / 3) + 0.5)))


@triton.jit
def hardswish_curvature(x, p):
    return tl.where((x > -3) & (x < 3), tl.full((), 1 / 3, x.dtype), 0)


@triton.jit
def _mish_gate(x):
    """tanh(softplus(x)) and its slope, from one exponential, which is the third result."""
    growth = tl.exp(tl.where(x > MISH_SATURATED, MISH_SATURATED, x))
    excess = growth * (growth + 2)
    slope = 4 * (growth / (excess + 2)) * ((growth + 1) / (excess + 2))
    return excess / (excess + 2), tl.where(x > MISH_SATURATED, 0, slope), growth


@triton.jit
def mish(x, p):
    return x * _mish_gate(x)[0]


@triton.jit
def mish_backward(grad, x, p):
    gate, slope, _ = _mish_gate(x)
    return grad * (gate + x * slope)


@triton.jit
def mish_curvature(x, p):
    gate, slope, growth = _mish_gate(x)
    return slope * (2 + x * (1 - 2 * gate * growth) / (1 + growth))


@triton.jit
def elu(x, alpha):
    return tl.where(x > 0, x, math.expm1(x) * alpha)


@triton.jit
def elu_backward(grad, x, alpha):
    return tl.where(x > 0, grad, grad * alpha * tl.exp(x))


@triton.jit
def elu_curvature(x, alpha):
    return tl.where(x >= 0, 0, tl.exp(x) * alpha)


@triton.jit
def general_softplus(x, p):
    """`p` is beta and the threshold."""
    beta, threshold = p
    smooth = relu(x * beta, p) + math.log1p_of_fraction(tl.exp(-tl.abs(x * beta)))
    return tl.where(x * beta > threshold, x, smooth / beta)


@triton.jit
def general_softplus_backward(grad, x, p):
    beta, threshold = p
    return tl.where(x * beta > threshold, grad, grad * math.sigmoid(x * beta))


@triton.jit
def general_softplus_curvature(x, p):
    beta, threshold = p
    decay = tl.exp(-tl.abs(x * beta))
    return tl.where(x * beta > threshold, 0, decay * beta / ((1 + decay) * (1 + decay)))


@triton.jit
def softplus(x, p):
    return general_softplus(x, (1.0, SOFTPLUS_THRESHOLD))


@triton.jit
def softplus_backward(grad, x, p):
    return general_softplus_backward(grad, x, (1.0, SOFTPLUS_THRESHOLD))


@triton.jit
def softplus_curvature(x, p):
    return general_softplus_curvature(x, (1.0, SOFTPLUS_THRESHOLD))


class Activation(NamedTuple):
    """`saves_result` says that backward reads the result and not the input. `parameter` is the default one."""

    value: Kernel
    backward: Kernel
    curvature: Kernel | None = None
    saves_result: bool = False
    parameter: float = 0.0


ACTIVATIONS = {
    "relu": Activation(relu, relu_backward, saves_result=True),
    # A result that was rounded up to 6 would lose its gradient.
    "relu6": Activation(relu6, relu6_backward),
    "leaky_relu": Activation(leaky_relu, leaky_relu_backward, parameter=0.01),
    "gelu": Activation(gelu, gelu_backward, gelu_curvature),
    "gelu_tanh": Activation(gelu_tanh, gelu_tanh_backward, gelu_tanh_curvature),
    "silu": Activation(silu, silu_backward, silu_curvature),
    "sigmoid": Activation(sigmoid, sigmoid_backward, sigmoid_curvature, saves_result=True),
    "tanh": Activation(tanh, tanh_backward, tanh_curvature, saves_result=True),
    "quick_gelu": Activation(quick_gelu, quick_gelu_backward, quick_gelu_curvature),
    "hardsigmoid": Activation(hardsigmoid, hardsigmoid_backward),
    "hardswish": Activation(hardswish, hardswish_backward, hardswish_curvature),
    "mish": Activation(mish, mish_backward, mish_curvature),
    "elu": Activation(elu, elu_backward, elu_curvature, parameter=1.0),
    "softplus": Activation(softplus, softplus_backward, softplus_curvature),
}
GENERAL_SOFTPLUS = Activation(general_softplus, general_softplus_backward, general_softplus_curvature)
NO_ACTIVATION = Activation(value=None, backward=None)
# The names of those whose backward reads the input.
READ_THEIR_INPUT = tuple(name for name, activation in ACTIVATIONS.items() if not activation.saves_result)
