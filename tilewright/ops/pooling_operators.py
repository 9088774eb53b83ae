"""The operators behind pooling, of images or volumes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.dense.pooling.geometry import Sliding, adaptive_windows
from tilewright.kernels.dense.pooling.planes import plane_mean, plane_mean_backward
from tilewright.kernels.dense.pooling.windows import avg_pool, max_pool, pool_backward
from tilewright.kernels.shared.layout import memory_format, prefers_channels_last
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec


def is_one_pixel(sizes: Sequence[int]) -> bool:
    return sizes[0] == 1 and sizes[1] == 1


def _is_channels_last(x: Tensor | Spec, axes: int) -> bool:
    """An unbatched volume would pass for a batch of images."""
    return x.dim() >= axes + 2 and prefers_channels_last(x)


def _empty_images(
    plan: Plan, like: Spec, sizes: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Spec:
    """With the batch and channels of `like`, and these further sizes."""
    layout = memory_format(channels_last and like.ndim == len(sizes) + 2, like.ndim)
    return plan.empty((*like.shape[: -len(sizes)], *sizes), dtype or like.dtype, layout)


@planned
def _plan_max(plan: Plan, x: Spec, *options: Any) -> Iterator[tuple[Spec, Spec]]:
    *settings, index_dtype = options
    sliding, channels_last = Sliding(*settings), _is_channels_last(x, len(settings[0]))
    y = _empty_images(plan, x, pooled := sliding.pooled(x.shape), channels_last)
    indices = None if index_dtype is None else _empty_images(plan, x, pooled, channels_last, index_dtype)
    yield y, plan.empty((0,), torch.int64) if indices is None else indices
    max_pool(plan, x, y, indices, sliding.windows(x.shape), channels_last)


@planned
def _plan_max_backward(
    plan: Plan, grad: Spec, sizes: list[int], channels_last: bool, indices: Spec, *settings: Any
) -> Iterator[Spec]:
    yield (dx := _empty_images(plan, grad, sizes, channels_last))
    pool_backward(plan, grad, dx, Sliding(*settings).windows(sizes), channels_last, indices=indices)


@planned
def _plan_chosen(plan: Plan, x: Spec, indices: Spec, *settings: Any) -> Iterator[Spec]:
    yield (y := plan.empty_like(indices, x.dtype))
    sliding = Sliding(*settings)
    if indices.strides != y.strides:
        indices = plan.copy(plan.empty_like(indices), indices)
    if list(y.shape) != [*x.shape[: -len(sliding.kernel)], *sliding.pooled(x.shape)]:
        raise RuntimeError(f"max_pool: indices of shape {list(y.shape)} do not belong to an input of {list(x.shape)}")
    max_pool(plan, x, y, indices, sliding.windows(x.shape), _is_channels_last(y, len(sliding.kernel)), chosen=True)


@planned
def _plan_avg(plan: Plan, x: Spec, *options: Any) -> Iterator[Spec]:
    *settings, count_padding, divisor = options
    sliding, channels_last = Sliding(*settings), _is_channels_last(x, len(settings[0]))
    yield (y := _empty_images(plan, x, sliding.pooled(x.shape), channels_last))
    avg_pool(plan, x, y, sliding.windows(x.shape), channels_last, count_padding, divisor)


@planned
def _plan_avg_backward(plan: Plan, grad: Spec, sizes: list[int], channels_last: bool, *options: Any) -> Iterator[Spec]:
    *settings, count_padding, divisor = options
    yield (dx := _empty_images(plan, grad, sizes, channels_last))
    pool_backward(plan, grad, dx, Sliding(*settings).windows(sizes), channels_last, count_padding, divisor)


@planned
def _plan_adaptive(plan: Plan, x: Spec, pooled: list[int]) -> Iterator[Spec]:
    channels_last = prefers_channels_last(x)
    yield (y := _empty_images(plan, x, pooled, channels_last))
    if is_one_pixel(pooled):
        plane_mean(plan, x, y)
    elif 0 not in pooled:
        avg_pool(plan, x, y, adaptive_windows(x.shape[-2:], pooled), channels_last)


@planned
def _plan_adaptive_backward(
    plan: Plan, grad: Spec, sizes: list[int], channels_last: bool, pooled: list[int]
) -> Iterator[Spec]:
    yield (dx := _empty_images(plan, grad, sizes, channels_last))
    if 0 in pooled:
        raise RuntimeError(f"adaptive_avg_pool2d: an output of size {pooled} has no gradient")
    if is_one_pixel(pooled):
        plane_mean_backward(plan, grad, dx)
    else:
        pool_backward(plan, grad, dx, adaptive_windows(sizes, pooled), channels_last)


def _save_layout(ctx: Any, y: Tensor, x: Tensor, *options: Any) -> None:
    """The first option has a number for each axis."""
    axes = len(options[0])
    ctx.layout, ctx.options = (x.shape[-axes:], _is_channels_last(x, axes)), options


def _save_max(ctx: Any, output: tuple[Tensor, Tensor], x: Tensor, *options: Any) -> None:
    (y, indices), (*settings, index_dtype) = output, options
    _save_layout(ctx, y, x, *settings)
    ctx.save_for_backward(x if index_dtype is None else indices)


def _max_gradient(ctx: Any, grad: Tensor, _: None) -> Tensor:
    (saved,) = ctx.saved_tensors
    # A graph that was traced without gradients has no indices.
    if saved.is_floating_point():
        saved = (max_pool2d if len(ctx.options[0]) == 2 else max_pool3d)(saved.detach(), *ctx.options, torch.int64)[1]
    return max_pool_backward(grad, *ctx.layout, saved, *ctx.options)


def _save_chosen(ctx: Any, y: Tensor, x: Tensor, indices: Tensor, *settings: Any) -> None:
    _save_layout(ctx, y, x, *settings)
    ctx.save_for_backward(indices)


def _save_options(ctx: Any, dx: Tensor, grad: Tensor, sizes: Any, channels_last: bool, *options: Any) -> None:
    ctx.options = options


def _save_indices(ctx: Any, dx: Tensor, grad: Tensor, sizes: Any, channels_last: bool, *rest: Any) -> None:
    indices, *ctx.options = rest
    ctx.save_for_backward(indices)


def _sliding(axes: int | str = "") -> str:
    return ", ".join(f"SymInt[{axes}] {name}" for name in Sliding._fields[:4]) + ", bool ceil_mode"


_COUNTING = "bool count_padding, SymInt? divisor"
_GRADIENT = "Tensor grad, SymInt[] sizes, bool channels_last"

max_pool2d, max_pool3d = (
    define(
        f"max_pool{axes}d(Tensor x, {_sliding(axes)}, ScalarType? index_dtype) -> (Tensor, Tensor)",
        run=_plan_max,
        save=_save_max,
        backward=_max_gradient,
    )
    for axes in (2, 3)
)
# With its indices fixed, max pooling is linear. These two are each other's derivatives.
max_pool_backward: Any = define(
    f"max_pool_backward({_GRADIENT}, Tensor indices, {_sliding()}) -> Tensor",
    run=_plan_max_backward,
    save=_save_indices,
    backward=lambda ctx, grad: _max_pool_chosen(grad, *ctx.saved_tensors, *ctx.options),
)
_max_pool_chosen: Any = define(
    f"max_pool_chosen(Tensor x, Tensor indices, {_sliding()}) -> Tensor",
    run=_plan_chosen,
    save=_save_chosen,
    backward=lambda ctx, grad: max_pool_backward(grad, *ctx.layout, *ctx.saved_tensors, *ctx.options),
)
# Averaging is linear, so the derivative of its gradient is the same average.
avg_pool2d, avg_pool3d = (
    define(
        f"avg_pool{axes}d(Tensor x, {_sliding(axes)}, {_COUNTING}) -> Tensor",
        run=_plan_avg,
        save=_save_layout,
        backward=lambda ctx, grad: avg_pool_backward(grad, *ctx.layout, *ctx.options),
    )
    for axes in (2, 3)
)
avg_pool_backward: Any = define(
    f"avg_pool_backward({_GRADIENT}, {_sliding()}, {_COUNTING}) -> Tensor",
    run=_plan_avg_backward,
    save=_save_options,
    backward=lambda ctx, grad: (avg_pool2d if len(ctx.options[0]) == 2 else avg_pool3d)(grad, *ctx.options),
)
adaptive_avg_pool2d = define(
    "adaptive_avg_pool2d(Tensor x, SymInt[2] pooled) -> Tensor",
    run=_plan_adaptive,
    save=_save_layout,
    backward=lambda ctx, grad: adaptive_avg_pool2d_backward(grad, *ctx.layout, *ctx.options),
)
adaptive_avg_pool2d_backward: Any = define(
    f"adaptive_avg_pool2d_backward({_GRADIENT}, SymInt[2] pooled) -> Tensor",
    run=_plan_adaptive_backward,
    save=_save_options,
    backward=lambda ctx, grad: adaptive_avg_pool2d(grad, *ctx.options),
)
