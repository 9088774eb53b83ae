"""Batch norm of (batch, channels, ...). An input is copied unless it is dense, contiguous or channels-last."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.dense.norm import passes
from tilewright.kernels.dense.norm.channels import Terms
from tilewright.kernels.dense.norm.formulas import shift_and_variance, store_rounded
from tilewright.kernels.dense.norm.partials import (
    GradientSums,
    Moments,
    clear,
    launch_merge,
    merge_sums,
    merged_moments,
    program_groups,
    store_moments,
)
from tilewright.kernels.shared.layout import memory_format, packs_channels_last
from tilewright.kernels.shared.repack import in_format
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec


@triton.jit
def _move(ptrs, value, momentum, mask):
    store_rounded(ptrs, momentum * value + (1 - momentum) * tl.load(ptrs, mask, 0).to(tl.float64), mask)


@triton.jit(do_not_specialize=["parts"])
def batch_statistics_kernel(
    partials_ptr, whole_ptr, mean_ptr, variance_ptr, running, momentum: tl.float64, parts, channels, members,
    INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Gives the mean and the variance or, for a later merge, the whole's moments as one part."""
    own = program_groups(channels, members, INDEX, BLOCK_COLUMNS)
    moments = merged_moments(partials_ptr, own, parts, channels, members, tl.float64, BLOCK_ROWS)
    size, pivot, total, squares = moments
    shift, variance = shift_and_variance(total, squares, tl.maximum(size, 1))
    if whole_ptr is not None:
        store_moments(whole_ptr, own.sample, channels, own.offs, moments)
    else:
        tl.store(mean_ptr + own.offs, pivot + shift, own.mask)
        tl.store(variance_ptr + own.offs, variance, own.mask)
    if running.mean is not None:
        if running.momentum is not None:
            rate = tl.load(running.momentum).to(tl.float64)
        else:
            rate = tl.full([], momentum, tl.float64)
        _move(running.mean + own.offs, pivot + shift, rate, own.mask & (size > 0))
        _move(running.variance + own.offs, variance * size / tl.maximum(size - 1, 1), rate, own.mask & (size > 1))


class Running(NamedTuple):
    """Statistics that move towards the batch's, in place. A `momentum` here overrides the one that is a number."""

    mean: Any = None
    variance: Any = None
    momentum: Any = None


def _empty_images(plan: Plan, x: Spec) -> Spec:
    return plan.empty(x.shape, x.dtype, memory_format(packs_channels_last(x), x.dim()))


def _empty_pair(plan: Plan, channels: int, dtype: torch.dtype) -> tuple[Spec, Spec]:
    """Statistics and the parameters' gradients are never 16-bit."""
    return plan.empty((channels,), accumulator_dtype(dtype)), plan.empty((channels,), accumulator_dtype(dtype))


def _transform(
    plan: Plan, weight: Spec | None, bias: Spec | None, mean: Spec, variance: Spec, eps: float, activation: str | None
) -> passes.Transform:
    weight, bias = (None if each is None else plan.contiguous(each) for each in (weight, bias))
    return passes.Transform(Terms(weight, bias, plan.contiguous(mean), plan.contiguous(variance)), eps, activation)


@planned
def evaluate(plan: Plan, x: Spec, *transform: Any) -> Iterator[Spec]:
    yield (y := _empty_images(plan, x))
    if x.numel():
        passes.normalize(plan, y, in_format(plan, x, packs_channels_last(x)), _transform(plan, *transform))


@planned
def train(
    plan: Plan, x: Spec, weight: Spec | None, bias: Spec | None, eps: float, activation: str | None,
    running: Running | None = None, momentum: Scalar | float = 0.0, moments: Spec | None = None,
) -> Iterator[tuple[Spec, Spec, Spec]]:  # fmt: skip
    """The result, and the batch's mean and biased variance. Those come from `moments`, if they are given."""
    y, (mean, variance) = _empty_images(plan, x), _empty_pair(plan, x.shape[1], x.dtype)
    yield y, mean, variance
    x = in_format(plan, x, packs_channels_last(x))
    moments = _partial_moments(plan, x) if moments is None else moments
    running = running or Running()
    packed = Running(*(None if each is None else plan.contiguous(each) for each in running))
    launch_merge(
        plan, batch_statistics_kernel, moments, 1, 1,
        partials_ptr=moments, whole_ptr=None, mean_ptr=mean, variance_ptr=variance, running=packed, momentum=momentum,
    )  # fmt: skip
    if x.numel():
        passes.normalize(plan, y, x, _transform(plan, weight, bias, mean, variance, eps, activation))
    for given, moved in zip(running, packed, strict=True):
        if moved is not given:
            plan.copy(given, moved)


def _partial_moments(plan: Plan, x: Spec) -> Spec:
    if x.numel():
        return passes.partial_moments(plan, x)
    return plan.zeros((1, len(Moments._fields), x.shape[1]), torch.float64)


@planned
def backward(
    plan: Plan, grad: Spec, x: Spec, of_batch: bool, for_input: bool, for_affine: bool, *terms: Any
) -> Iterator[tuple[Spec, Spec, Spec]]:
    """The gradients of the input, the weight and the bias. One that is not needed is empty."""
    dx = _empty_images(plan, x) if for_input else plan.empty((0,), x.dtype)
    dweight, dbias = _empty_pair(plan, x.shape[1] if of_batch or for_affine else 0, x.dtype)
    yield dx, dweight, dbias
    grad, x = (in_format(plan, each, packs_channels_last(x)) for each in (grad, x))
    transform, sums = _transform(plan, *terms), GradientSums(dweight, dbias)
    if of_batch or for_affine:
        _sums_into(plan, sums, grad, x, transform)
    if for_input and x.numel():
        passes.input_gradient(plan, dx, grad, x, transform, sums if of_batch else None, x.numel() // x.shape[1])


def _sums_into(plan: Plan, sums: GradientSums, grad: Spec, x: Spec, transform: passes.Transform) -> None:
    if x.numel():
        merge_sums(plan, passes.partial_gradient_sums(plan, grad, x, transform), sums)
    else:
        clear(plan, sums)


# Several ranks exchange what the next two give. Their inputs and gradients are dense in one format.


@planned
def own_moments(plan: Plan, x: Spec) -> Spec:
    """As one part, so that `train` can take those of all ranks, concatenated."""
    partials = _partial_moments(plan, x)
    whole = plan.empty((1, *partials.shape[1:]), torch.float64)
    launch_merge(
        plan, batch_statistics_kernel, partials, 1, 1,
        partials_ptr=partials, whole_ptr=whole, mean_ptr=None, variance_ptr=None, running=Running(), momentum=0.0,
    )  # fmt: skip
    return whole


@planned
def own_gradient_sums(plan: Plan, grad: Spec, x: Spec, *terms: Any) -> tuple[Spec, Spec]:
    dweight, dbias = _empty_pair(plan, x.shape[1], torch.float64)
    _sums_into(plan, GradientSums(dweight, dbias), grad, x, _transform(plan, *terms))
    return dweight, dbias


@planned
def shared_input_gradient(plan: Plan, grad: Spec, x: Spec, shares: Spec, *terms: Any) -> Spec:
    """`shares` is (2, ranks, channels): each rank's gradient sums, divided by the count of all ranks' values."""
    dx, means = plan.empty_like(x), GradientSums(*_empty_pair(plan, x.shape[1], x.dtype))
    if x.numel():
        merge_sums(plan, GradientSums(*plan.contiguous(shares)), means)
        passes.input_gradient(plan, dx, grad, x, _transform(plan, *terms), means, 1)
    return dx
