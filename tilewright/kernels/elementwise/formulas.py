"""Each activation, its backward formula, and that formula's own derivative.

`value(x, p)` is the activation, where `p` is its one parameter, if it has any. `backward(grad, saved, p)` is the
gradient of x, where `saved` is x or the result, as the table in activations.py says. `curvature(saved, p)` is the
derivative of `backward(1, saved, p)`; piecewise linear activations have none.
"""

import triton
import triton.language as tl

from tilewright.kernels import math

SQRT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)
# The tanh form of GELU is x * sigmoid(LINEAR * x + CUBIC * x^3).
GELU_LINEAR = tl.constexpr(1.5957691216057308)
GELU_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)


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
def _gelu_gate(x):
    """The sigmoid in GELU's tanh form, and the slope of its argument."""
    return math.sigmoid(x * (x * x * GELU_CUBIC + GELU_LINEAR)), 3 * x * x * GELU_CUBIC + GELU_LINEAR


@triton.jit
def gelu_tanh(x, p):
    return x * _gelu_gate(x)[0]


@triton.jit
def gelu_tanh_backward(grad, x, p):
    gate, rise = _gelu_gate(x)
    return grad * gate * (1 + x * (1 - gate) * rise)


@triton.jit
def gelu_tanh_curvature(x, p):
    gate, rise = _gelu_gate(x)
    return gate * (1 - gate) * (2 * rise + x * ((1 - 2 * gate) * rise * rise + 6 * x * GELU_CUBIC))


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
