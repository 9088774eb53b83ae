"""The arithmetic that the norms share.

A mean is kept as two numbers: a `pivot` near it, and the `shift` that remains. One float would lose the digits that
matter when the mean is large and the variance small.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared.math import divide, maximum, sqrt


class Statistics(NamedTuple):
    """`scale` is one over the standard deviation."""

    pivot: Any
    shift: Any
    scale: Any


@triton.jit
def average(total, count):
    return divide(total, tl.cast(count, total.dtype))


@triton.jit
def inverse_deviation(variance, eps):
    return divide(tl.full(variance.shape, 1, variance.dtype), sqrt(variance + tl.full((), eps, variance.dtype)))


@triton.jit
def shift_and_variance(total, squares, count):
    """From the sums of x - pivot and of its square."""
    shift = average(total, count)
    return shift, maximum(average(squares, count) - shift * shift, 0.0)


@triton.jit
def statistics_of(pivot, total, squares, count, eps):
    shift, variance = shift_and_variance(total, squares, count)
    return Statistics(pivot, shift, inverse_deviation(variance, eps))


@triton.jit
def standardized(x, statistics, CENTERED: tl.constexpr):
    if CENTERED:
        x = x - statistics.pivot[:, None] - statistics.shift[:, None]
    return x * statistics.scale[:, None]


@triton.jit
def store_statistics(ptr, count, offs, mask, statistics, CENTERED: tl.constexpr):
    """In planes of `count` values: the scale and then, if the norm centres, the pivot and the shift."""
    tl.store(ptr + offs, statistics.scale, mask)
    if CENTERED:
        tl.store(ptr + count + offs, statistics.pivot, mask)
        tl.store(ptr + count + count + offs, statistics.shift, mask)


@triton.jit
def load_statistics(ptr, count, offs, mask, CENTERED: tl.constexpr):
    scale = tl.load(ptr + offs, mask, 0)
    pivot, shift = tl.zeros_like(scale), tl.zeros_like(scale)
    if CENTERED:
        pivot = tl.load(ptr + count + offs, mask, 0)
        shift = tl.load(ptr + count + count + offs, mask, 0)
    return Statistics(pivot, shift, scale)


@triton.jit
def input_gradient(weighted, unit, mean, overlap, scale, CENTERED: tl.constexpr):
    """`weighted` is the gradient of `unit`, the standardized input. `overlap` is the mean of their product."""
    if CENTERED:
        weighted -= mean[:, None]
    return (weighted - unit * overlap[:, None]) * scale[:, None]


@triton.jit
def store_rounded(ptrs, value, mask):
    """A float64 reaches 16 bits by way of float32."""
    if ptrs.dtype.element_ty != tl.float64:
        value = value.to(tl.float32)
    tl.store(ptrs, value, mask)
