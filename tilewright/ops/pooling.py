"""Max, average and adaptive average pooling over images."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewright.kernels.dense.pooling.geometry import Sliding, adaptive_windows
from tilewright.kernels.dense.pooling.planes import plane_mean, plane_mean_backward
from tilewright.kernels.dense.pooling.windows import avg_pool, max_pool, pool_backward
from tilewright.kernels.shared.layout import memory_format, prefers_channels_last
from tilewright.ops.checks import check_floats, is_integer, pair
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

Size2d = int | Sequence[int]


def max_pool2d(
    input: torch.Tensor,
    kernel_size: Size2d,
    stride: Size2d | None = None,
    padding: Size2d = 0,
    dilation: Size2d = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Like `torch.nn.functional.max_pool2d`. With `return_indices`, the result is a pair of tensors."""
    check_floats("max_pool2d", input=input)
    sliding = _checked_sliding("max_pool2d", input, kernel_size, stride, padding, dilation, ceil_mode)
    if return_indices:
        return _max_pool2d(input, *sliding, torch.int64)
    needs_indices = input.requires_grad and torch.is_grad_enabled()
    return _max_pool2d(input, *sliding, _narrowest_index_dtype(input) if needs_indices else None)[0]


def avg_pool2d(
    input: torch.Tensor,
    kernel_size: Size2d,
    stride: Size2d | None = None,
    padding: Size2d = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> torch.Tensor:
    """Like `torch.nn.functional.avg_pool2d`."""
    check_floats("avg_pool2d", input=input)
    if input.dim() < 3:
        raise IndexError(f"avg_pool2d: input needs channels, height and width, but has shape {list(input.shape)}")
    sliding = _checked_sliding("avg_pool2d", input, kernel_size, stride, padding, 1, ceil_mode)
    if not (divisor_override is None or is_integer(divisor_override)):
        raise TypeError(f"avg_pool2d: divisor_override must be an int, not {type(divisor_override).__name__}")
    if divisor_override == 0:
        raise RuntimeError("avg_pool2d: divisor_override must not be zero")
    return _avg_pool2d(input, *sliding, count_include_pad, divisor_override)


def adaptive_avg_pool2d(input: torch.Tensor, output_size: int | Sequence[int | None]) -> torch.Tensor:
    """Like `torch.nn.functional.adaptive_avg_pool2d`."""
    function, sizes = "adaptive_avg_pool2d", output_size
    check_floats(function, input=input)
    if isinstance(sizes, Sequence):
        if input.dim() <= len(sizes):
            raise ValueError(f"{function}: input needs at least {len(sizes) + 1} dimensions, but has {input.dim()}")
        if len(sizes) != 2:
            raise RuntimeError(f"{function}: output_size must be an int or a pair, but got {output_size!r}")
        sizes = [own if size is None else size for size, own in zip(sizes, input.shape[-2:], strict=True)]
    pooled = pair(function, "output_size", sizes)
    if pooled[0] < 0 or pooled[1] < 0:
        raise RuntimeError(f"{function}: output_size must not be negative, but got {pooled}")
    # PyTorch pools to one pixel with `mean`, which takes any rank and empty planes.
    if _is_one_pixel(pooled):
        if input.dim() < 2:
            raise IndexError(f"{function}: input needs a height and a width, but has shape {list(input.shape)}")
    elif input.dim() not in (3, 4) or input.shape[-2] == 0 or input.shape[-1] == 0:
        raise RuntimeError(f"{function}: expected a 3D or 4D input with pixels, but got shape {list(input.shape)}")
    return _adaptive_avg_pool2d(input, pooled)


def _checked_sliding(
    function: str, input: torch.Tensor,
    kernel_size: Size2d, stride: Size2d | None, padding: Size2d, dilation: Size2d, ceil_mode: bool,
) -> Sliding:  # fmt: skip
    kernel = pair(function, "kernel_size", kernel_size)
    if stride is None or (isinstance(stride, Sequence) and not stride):
        stride = kernel
    steps = pair(function, "stride", stride)
    pads, gaps = pair(function, "padding", padding), pair(function, "dilation", dilation)
    for name, values in (("kernel_size", kernel), ("stride", steps), ("dilation", gaps)):
        if values[0] <= 0 or values[1] <= 0:
            raise RuntimeError(f"{function}: {name} must be greater than zero, but got {values}")
    if not (0 <= pads[0] <= kernel[0] // 2 and 0 <= pads[1] <= kernel[1] // 2):
        raise RuntimeError(f"{function}: padding must be between 0 and half of kernel_size {kernel}, but got {pads}")
    shape = input.shape
    if len(shape) not in (3, 4) or shape[-3] == 0 or shape[-2] == 0 or shape[-1] == 0:
        raise RuntimeError(f"{function}: expected a 3D or 4D input, empty only in its batch, but got {list(shape)}")
    sliding = Sliding(kernel, steps, pads, gaps, ceil_mode)
    pooled = sliding.pooled(shape)
    if pooled[0] < 1 or pooled[1] < 1:
        raise RuntimeError(f"{function}: an input of shape {list(shape)} is too small. Its output would be {pooled}")
    return sliding


def _is_one_pixel(sizes: Sequence[int]) -> bool:
    return sizes[0] == 1 and sizes[1] == 1


def _narrowest_index_dtype(x: torch.Tensor) -> torch.dtype:
    return torch.int32 if x.shape[-2] * x.shape[-1] < 2**31 else torch.int64


def _empty_images(
    plan: Plan, like: Spec, sizes: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> Spec:
    """With the batch and channels of `like`, and this height and width."""
    return plan.empty((*like.shape[:-2], *sizes), dtype or like.dtype, memory_format(channels_last and like.ndim == 4))


@planned
def _plan_max(plan: Plan, x: Spec, *options: Any) -> Iterator[tuple[Spec, Spec]]:
    *settings, index_dtype = options
    sliding, channels_last = Sliding(*settings), prefers_channels_last(x)
    y = _empty_images(plan, x, sliding.pooled(x.shape), channels_last)
    indices = None if index_dtype is None else _empty_images(plan, x, y.shape[-2:], channels_last, index_dtype)
    yield y, plan.empty((0,), torch.int64) if indices is None else indices
    max_pool(plan, x, y, indices, sliding.windows(x.shape), channels_last)


@planned
def _plan_max_backward(
    plan: Plan, grad: Spec, sizes: list[int], channels_last: bool, indices: Spec, *settings: Any
) -> Iterator[Spec]:
    yield (dx := _empty_images(plan, grad, sizes, channels_last))
    pool_backward(plan, grad, dx, Sliding(*settings).windows(sizes), channels_last, indices=indices)


@planned
def _plan_avg(plan: Plan, x: Spec, *options: Any) -> Iterator[Spec]:
    *settings, count_padding, divisor = options
    sliding, channels_last = Sliding(*settings), prefers_channels_last(x)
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
    if _is_one_pixel(pooled):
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
    if _is_one_pixel(pooled):
        plane_mean_backward(plan, grad, dx)
    else:
        pool_backward(plan, grad, dx, adaptive_windows(sizes, pooled), channels_last)


def _save_layout(ctx: Any, y: torch.Tensor, x: torch.Tensor, *options: Any) -> None:
    ctx.layout = x.shape[-2:], prefers_channels_last(x)
    ctx.options = options


def _save_max(ctx: Any, output: tuple[torch.Tensor, torch.Tensor], x: torch.Tensor, *options: Any) -> None:
    (y, indices), (*settings, index_dtype) = output, options
    _save_layout(ctx, y, x, *settings)
    ctx.save_for_backward(x if index_dtype is None else indices)


def _max_gradient(ctx: Any, grad: torch.Tensor, _: None) -> torch.Tensor:
    (saved,) = ctx.saved_tensors
    # A graph that was traced without gradients has no indices.
    if saved.is_floating_point():
        saved = _max_pool2d(saved.detach(), *ctx.options, torch.int64)[1]
    return _max_pool2d_backward(grad, *ctx.layout, saved, *ctx.options)


def _save_options(ctx: Any, dx: torch.Tensor, grad: torch.Tensor, sizes: Any, channels_last: bool, *rest: Any) -> None:
    ctx.options = rest


_SLIDING = "SymInt[2] kernel, SymInt[2] stride, SymInt[2] padding, SymInt[2] dilation, bool ceil_mode"
_AVERAGE = f"{_SLIDING}, bool count_padding, SymInt? divisor"
_GRADIENT = "Tensor grad, SymInt[2] sizes, bool channels_last"

_max_pool2d = define(
    f"max_pool2d(Tensor x, {_SLIDING}, ScalarType? index_dtype) -> (Tensor, Tensor)",
    run=_plan_max,
    save=_save_max,
    backward=_max_gradient,
)
_max_pool2d_backward = define(
    f"max_pool2d_backward({_GRADIENT}, Tensor indices, {_SLIDING}) -> Tensor", run=_plan_max_backward
)
# Averaging is linear, so the derivative of its gradient is the same average.
_avg_pool2d = define(
    f"avg_pool2d(Tensor x, {_AVERAGE}) -> Tensor",
    run=_plan_avg,
    save=_save_layout,
    backward=lambda ctx, grad: _avg_pool2d_backward(grad, *ctx.layout, *ctx.options),
)
_avg_pool2d_backward: Any = define(
    f"avg_pool2d_backward({_GRADIENT}, {_AVERAGE}) -> Tensor",
    run=_plan_avg_backward,
    save=_save_options,
    backward=lambda ctx, grad: _avg_pool2d(grad, *ctx.options),
)
_adaptive_avg_pool2d = define(
    "adaptive_avg_pool2d(Tensor x, SymInt[2] pooled) -> Tensor",
    run=_plan_adaptive,
    save=_save_layout,
    backward=lambda ctx, grad: _adaptive_avg_pool2d_backward(grad, *ctx.layout, *ctx.options),
)
_adaptive_avg_pool2d_backward: Any = define(
    f"adaptive_avg_pool2d_backward({_GRADIENT}, SymInt[2] pooled) -> Tensor",
    run=_plan_adaptive_backward,
    save=_save_options,
    backward=lambda ctx, grad: _adaptive_avg_pool2d(grad, *ctx.options),
)
