"""One step of each optimizer, on values that are already loaded. The order of operations is PyTorch's."""

import triton
import triton.language as tl

from tilewright.kernels.shared import math


@triton.jit
def sgd_momentum(grad, velocity, momentum, grad_share, NESTEROV: tl.constexpr):
    """The direction of the step, and the new velocity."""
    velocity = velocity * momentum + grad * grad_share
    if NESTEROV:
        direction = grad + velocity * momentum
    else:
        direction = velocity
    return direction, velocity


@triton.jit
def adam_moments(grad, mean, square, mean_share, beta2, square_share):
    """A share is one minus a beta, taken in float64. Starting from the nearer end keeps the mean exact at both."""
    is_slow = mean_share < 0.5
    mean = tl.where(is_slow, mean, grad) + tl.where(is_slow, mean_share, mean_share - 1) * (grad - mean)
    return mean, square * beta2 + square_share * grad * grad


@triton.jit
def adam_change(mean, square, step_size, root_correction, eps):
    return math.divide(step_size * mean, math.sqrt(square) * root_correction + eps)


@triton.jit
def bias_correction(beta, step):
    return 1 - tl.exp(step * tl.log(beta))
