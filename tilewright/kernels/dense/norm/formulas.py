"""The arithmetic that layer, RMS and group norms share.

A mean is kept as two numbers: a `pivot` near it, and the `shift` that remains. One float would lose the digits that
matter when the mean is large and the variance small.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared.math import divide, maximum, sqrt


@triton.jit
def average(total, count):
    return divide(total, tl.cast(count, total.dtype))


@triton.jit
def shift_and_scale(total, squares, count, eps):
    """From the sums of x - pivot and of its square, the rest of the mean and one over the standard deviation."""
    shift = average(total, count)
    variance = maximum(average(squares, count) - shift * shift, 0.0)
    return shift, divide(tl.full(total.shape, 1, total.dtype), sqrt(variance + tl.full((), eps, total.dtype)))


@triton.jit
def standardized(x, statistics, CENTERED: tl.constexpr):
    pivot, shift, scale = statistics
    if CENTERED:
        x = x - pivot[:, None] - shift[:, None]
    return x * scale[:, None]


@triton.jit
def store_statistics(ptr, count, offs, mask, statistics, CENTERED: tl.constexpr):
    """In planes of `count` values: the scale and then, if the norm centres, the pivot and the shift."""
    pivot, shift, scale = statistics
    tl.store(ptr + offs, scale, mask)
    if CENTERED:
        tl.store(ptr + count + offs, pivot, mask)
        tl.store(ptr + count + count + offs, shift, mask)


@triton.jit
def load_statistics(ptr, count, offs, mask, CENTERED: tl.constexpr):
    scale = tl.load(ptr + offs, mask, 0)
    pivot, shift = tl.zeros_like(scale), tl.zeros_like(scale)
    if CENTERED:
        pivot = tl.load(ptr + count + offs, mask, 0)
        shift = tl.load(ptr + count + count + offs, mask, 0)
    return pivot, shift, scale


@triton.jit
def input_gradient(weighted, unit, mean, overlap, scale, CENTERED: tl.constexpr):
    """`weighted` is the gradient of `unit`, the standardized input. `overlap` is the mean of their product."""
    if CENTERED:
        weighted -= mean[:, None]
    return (weighted - unit * overlap[:, None]) * scale[:, None]
