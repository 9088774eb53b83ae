"""The update of each sparse optimizer. They share no code, so that a change to one cannot alter another.

Each returns what to subtract from the weight, and the new moments. A share is one minus a beta, taken in float64.
"""

import triton
import triton.language as tl  # noqa: F401  Triton's interpreter looks for it beside every jit function.

from tilewright.kernels.shared import math


@triton.jit
def sparse_adam(grad, mean, square, rate, beta1, mean_share, beta2, square_share, eps):
    mean += mean_share * (grad - mean)
    square += square_share * (grad * grad - square)
    return rate * math.divide(mean, math.sqrt(square) + eps), mean, square


@triton.jit
def async_adam(grad, mean, square, rate, beta1, mean_share, beta2, square_share, eps):
    mean += mean_share * (grad - mean)
    square += square_share * (grad * grad - square)
    return rate * math.divide(mean, math.sqrt(square) + eps), mean, square


@triton.jit
def async_rmsprop(grad, mean, square, rate, beta1, mean_share, beta2, square_share, eps):
    square = beta2 * square + square_share * grad * grad
    mean = beta1 * mean + math.divide(rate * grad, math.sqrt(square + eps))
    return mean, mean, square
