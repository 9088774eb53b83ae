"""The derivatives of softmax's and the norms' backward passes, from elementwise formulas and sums.

Tensors broadcast against each other. `outer` is the gradient of what the backward pass gave for the input.
"""

from collections.abc import Iterator, Sequence

import torch
import triton
import triton.language as tl

from tilewright.compiler.frontend import Kernel
from tilewright.kernels.dense.elementwise import map_into
from tilewright.kernels.shared.math import divide, sqrt
from tilewright.kernels.shared.sums import sum_into
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec


@triton.jit
def _product(inputs, factor, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    total = inputs[0] * factor
    for i in tl.static_range(1, len(inputs)):
        total *= inputs[i]
    return (total,)


@triton.jit
def _exponential(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    return (tl.exp(inputs[0]),)


def _wide(plan: Plan, like: Spec) -> Spec:
    return plan.empty_like(like, accumulator_dtype(like.dtype))


def _mapped(plan: Plan, formula: Kernel, inputs: Sequence[Spec], parameter: float = 0.0) -> Spec:
    """Unrounded, and shaped like the first input."""
    map_into(plan, (out := _wide(plan, inputs[0]),), formula, tuple(inputs), parameter=parameter)
    return out


def _summed(plan: Plan, shape: Sequence[int], factor: float, *terms: Spec) -> Spec:
    """The sum of the terms' product, down to this shape."""
    sum_into(plan, out := plan.empty(shape, accumulator_dtype(terms[0].dtype)), _mapped(plan, _product, terms, factor))
    return out


@triton.jit
def _of_softmax(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    outer, grad, y, mean_outer, mean_grad = inputs
    return y * (outer - mean_outer), outer * (grad - mean_grad) - grad * mean_outer


@triton.jit
def _of_log_softmax(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    outer, _, probabilities, mean_outer, total_grad = inputs
    return outer - mean_outer, -outer * probabilities * total_grad


@planned
def softmax_double_backward(
    plan: Plan, outer: Spec, grad: Spec, y: Spec, dim: int, log: bool
) -> Iterator[tuple[Spec, Spec]]:
    """The gradients of `grad` and of `y`."""
    yield (results := (plan.empty(y.shape, grad.dtype), plan.empty(y.shape, y.dtype)))
    if not y.numel():
        return
    rows = [1 if axis == dim else size for axis, size in enumerate(y.shape)]
    outer, grad = outer.expand(y.shape), grad.expand(y.shape)
    probabilities = _mapped(plan, _exponential, [y]) if log else y
    mean_outer = _summed(plan, rows, 1.0, probabilities, outer)
    of_grad = _summed(plan, rows, 1.0, grad) if log else _summed(plan, rows, 1.0, y, grad)
    inputs = outer, grad, probabilities, mean_outer, of_grad
    map_into(plan, results, _of_log_softmax if log else _of_softmax, inputs)


@triton.jit
def _inverse_deviation(inputs, eps, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    return (divide(tl.full(inputs[0].shape, 1, inputs[0].dtype), sqrt(inputs[0] + eps)),)


@triton.jit
def _standardized(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    x, pivot, shift, scale = inputs
    return ((x - pivot - shift) * scale,)


@triton.jit
def _projected(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    v, unit, mean, overlap = inputs
    return (v - mean - unit * overlap,)


@triton.jit
def _of_norm_grad(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    free_outer, unit, scale, weight, of_weight, of_bias = inputs
    return (free_outer * scale * weight + of_weight * unit + of_bias,)


@triton.jit
def _of_norm_input(inputs, p, VALUE: tl.constexpr, BACKWARD: tl.constexpr, CURVATURE: tl.constexpr):
    free_outer, free_weighted, free_direct, unit, scale, outer_overlap, weighted_overlap, agreement = inputs
    through_dx = unit * agreement + free_outer * weighted_overlap + free_weighted * outer_overlap
    return (scale * (free_direct - scale * through_dx),)


@planned
def norm_double_backward(
    plan: Plan, outer: Spec | None, of_weight: Spec | None, of_bias: Spec | None,
    grad: Spec, x: Spec, weight: Spec | None, pivot: Spec | None, shift: Spec | None, spread: Spec,
    eps: float | None, is_fixed: bool,
) -> Iterator[tuple[Spec, Spec, Spec | None]]:  # fmt: skip
    """The gradients of `grad`, `x` and `weight`. The statistics' shape tells which axes the norm runs along.

    `spread` is the variance if there is an `eps`, and otherwise the scale. A norm without a `pivot` does not centre.
    With `unit` the standardized input, the backward pass gave `scale * free(grad * weight)`. There `free(v)` is
    `v - mean(v) - unit * mean(v * unit)`, or `v` itself if the statistics are fixed.
    """
    dgrad, dx = plan.empty_like(x, grad.dtype), plan.empty_like(x)
    yield dgrad, dx, (dweight := None if weight is None else plan.empty(weight.shape, weight.dtype))
    if not x.numel():
        if dweight is not None:
            plan.fill(dweight, 0)
        return
    wide, share = accumulator_dtype(x.dtype), spread.numel() / x.numel()
    zero, one = plan.zeros((), wide), plan.fill(plan.empty((), wide), 1)
    outer, of_weight, of_bias, center, shift = (
        zero if each is None else each for each in (outer, of_weight, of_bias, pivot, shift)
    )
    scale = spread if eps is None else _mapped(plan, _inverse_deviation, [spread], eps)
    unit, weight = _mapped(plan, _standardized, [x, center, shift, scale]), one if weight is None else weight

    def mean(*terms: Spec) -> Spec:
        return zero if is_fixed else _summed(plan, spread.shape, share, *terms)

    def free(*factors: Spec) -> tuple[Spec, Spec]:
        """Of the factors' product, and its mean product with `unit`."""
        map_into(plan, (v := _wide(plan, x),), _product, factors, parameter=1.0)
        overlap = mean(v, unit)
        return _mapped(plan, _projected, [v, unit, zero if pivot is None else mean(v), overlap]), overlap

    (free_outer, outer_overlap), (free_weighted, weighted_overlap) = free(outer), free(grad, weight)
    map_into(plan, (dgrad,), _of_norm_grad, (free_outer, unit, scale, weight, of_weight, of_bias))
    if dweight is not None:
        # These terms mostly cancel.
        terms = plan.empty_like(x, torch.float64 if dweight.dtype == x.dtype == torch.float32 else wide)
        map_into(plan, (terms,), _product, (free_outer, grad, scale), parameter=1.0)
        sum_into(plan, dweight, terms)
    agreement, free_direct = mean(free_outer, grad, weight), free(grad, of_weight)[0]
    inputs = free_outer, free_weighted, free_direct, unit, scale, outer_overlap, weighted_overlap, agreement
    map_into(plan, (dx,), _of_norm_input, inputs)
