"""Each activation, its backward formula, and that formula's own derivative.

`value(x, p)` is the activation, where `p` is its one parameter, if it has any. `backward(grad, saved, p)` is the
gradient of x, where `saved` is x or the result, as the table in activations.py says. `curvature(saved, p)` is the
derivative of `backward(1, saved, p)`; piecewise linear activations have none.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared import math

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


# What `map_kernel` computes. Each of these maps a tuple of input tiles to a tuple of output tiles, for any activation.


@triton.jit
def _sum_from(inputs, FIRST: tl.constexpr):
    total = inputs[FIRST]
    for i in tl.static_range(FIRST + 1, len(inputs)):
        total += inputs[i]
    return total


@triton.jit
def activated(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    """The inputs are the terms of the activation's argument."""
    total = _sum_from(inputs, 0)
    if VALUE is not None:
        total = VALUE(total, p)
    return (total,)


@triton.jit
def activated_backward(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    """The inputs are the gradient and the terms of `saved`."""
    return (BACKWARD(inputs[0], _sum_from(inputs, 1), p),)


@triton.jit
def activated_double_backward(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    """The inputs are the two gradients and the terms of `saved`."""
    return (inputs[0] * inputs[1] * CURVATURE(_sum_from(inputs, 2), p),)


@triton.jit
def gated(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    gate, up = inputs
    return (VALUE(gate, p) * up,)


@triton.jit
def gated_backward(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    grad, gate, up = inputs
    return BACKWARD(grad * up, gate, p), grad * VALUE(gate, p)


@triton.jit
def gated_double_backward(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    """The gradients of `gated_backward`'s three inputs, from those of its two results."""
    of_gate, of_up, grad, gate, up = inputs
    return (
        BACKWARD(of_gate * up, gate, p) + of_up * VALUE(gate, p),
        of_gate * grad * up * CURVATURE(gate, p) + BACKWARD(of_up * grad, gate, p),
        BACKWARD(of_gate * grad, gate, p),
    )
