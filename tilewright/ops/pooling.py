"""Max, average and adaptive average pooling. A 1D image is one row high."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.dense.pooling.geometry import Sliding
from tilewright.ops import pooling_operators as operators
from tilewright.ops.checks import autocast, autocast_dtype, check_floats, for_each_axis, is_integer, pair

Size = int | Sequence[int]


def max_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Like `torch.nn.functional.max_pool1d`. With `return_indices`, the result is a pair of tensors."""
    sliding = checked_sliding("max_pool1d", 1, input, kernel_size, stride, padding, dilation, ceil_mode)
    found = _maxima(operators.max_pool2d, input.unsqueeze(-2), sliding, return_indices)
    if return_indices:
        return found[0].squeeze(-2), found[1].squeeze(-2)
    # Torch has a kernel of its own for inference on a CPU, whose result is contiguous.
    return found.squeeze(-2).contiguous() if input.is_cpu and not found.requires_grad else found.squeeze(-2)


def max_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Like `torch.nn.functional.max_pool2d`. With `return_indices`, the result is a pair of tensors."""
    sliding = checked_sliding("max_pool2d", 2, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _maxima(operators.max_pool2d, input, sliding, return_indices)


def max_pool3d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Like `torch.nn.functional.max_pool3d`. With `return_indices`, the result is a pair of tensors."""
    input = input if return_indices else _widened_on_cpu(input)
    sliding = checked_sliding("max_pool3d", 3, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _maxima(operators.max_pool3d, input, sliding, return_indices)


def avg_pool1d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Like `torch.nn.functional.avg_pool1d`."""
    sliding = checked_sliding("avg_pool1d", 1, input, kernel_size, stride, padding, 1, ceil_mode)
    return operators.avg_pool2d(input.unsqueeze(-2), *sliding, count_include_pad, None).squeeze(-2)


def avg_pool2d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Like `torch.nn.functional.avg_pool2d`."""
    if isinstance(input, Tensor) and input.dim() < 3:
        raise IndexError(f"avg_pool2d: input needs channels, height and width, but has shape {list(input.shape)}")
    sliding = checked_sliding("avg_pool2d", 2, input, kernel_size, stride, padding, 1, ceil_mode)
    _check_divisor("avg_pool2d", divisor_override)
    return operators.avg_pool2d(input, *sliding, count_include_pad, divisor_override)


def avg_pool3d(
    input: Tensor,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """Like `torch.nn.functional.avg_pool3d`."""
    sliding = checked_sliding("avg_pool3d", 3, input, kernel_size, stride, padding, 1, ceil_mode)
    _check_divisor("avg_pool3d", divisor_override)
    if any(size < taps for size, taps in zip(input.shape[-3:], sliding.kernel, strict=True)):
        raise RuntimeError(f"avg_pool3d: the input {list(input.shape)} is smaller than kernel_size {sliding.kernel}")
    return operators.avg_pool3d(_widened_on_cpu(input), *sliding, count_include_pad, divisor_override).contiguous()


def adaptive_avg_pool2d(input: Tensor, output_size: int | Sequence[int | None]) -> Tensor:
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
    if operators.is_one_pixel(pooled):
        if input.dim() < 2:
            raise IndexError(f"{function}: input needs a height and a width, but has shape {list(input.shape)}")
    elif input.dim() not in (3, 4) or input.shape[-2] == 0 or input.shape[-1] == 0:
        raise RuntimeError(f"{function}: expected a 3D or 4D input with pixels, but got shape {list(input.shape)}")
    return operators.adaptive_avg_pool2d(input, pooled)


def _maxima(operator: Any, x: Tensor, sliding: Sliding, return_indices: bool) -> Any:
    if return_indices:
        return operator(x, *sliding, torch.int64)
    if not (x.requires_grad and torch.is_grad_enabled()):
        return operator(x, *sliding, None)[0]
    pixels = math.prod(x.shape[-len(sliding.kernel) :])
    return operator(x, *sliding, torch.int32 if pixels < 2**31 else torch.int64)[0]


def _widened_on_cpu(x: Tensor) -> Tensor:
    """Autocast does so for volumes."""
    return autocast(x, torch.float32) if autocast_dtype(x) is not None and x.is_cpu else x


def _check_divisor(function: str, divisor: int | None) -> None:
    if not (divisor is None or is_integer(divisor)):
        raise TypeError(f"{function}: divisor_override must be an int, not {type(divisor).__name__}")
    if divisor == 0:
        raise RuntimeError(f"{function}: divisor_override must not be zero")


def checked_sliding(
    function: str, axes: int, input: Tensor,
    kernel_size: Size, stride: Size | None, padding: Size, dilation: Size, ceil_mode: bool,
) -> Sliding:  # fmt: skip
    check_floats(function, input=input)
    kernel = for_each_axis(function, "kernel_size", kernel_size, axes)
    if stride is None or (isinstance(stride, Sequence) and not stride):
        stride = kernel
    steps = for_each_axis(function, "stride", stride, axes)
    pads, gaps = for_each_axis(function, "padding", padding, axes), for_each_axis(function, "dilation", dilation, axes)
    for name, values in (("kernel_size", kernel), ("stride", steps), ("dilation", gaps)):
        if any(value <= 0 for value in values):
            raise RuntimeError(f"{function}: {name} must be greater than zero, but got {values}")
    if not all(0 <= pad <= taps // 2 for pad, taps in zip(pads, kernel, strict=True)):
        raise RuntimeError(f"{function}: padding must be between 0 and half of kernel_size {kernel}, but got {pads}")
    shape = input.shape
    if len(shape) not in (axes + 1, axes + 2) or any(size == 0 for size in shape[-axes - 1 :]):
        raise RuntimeError(
            f"{function}: expected a {axes + 1}D or {axes + 2}D input, empty only in its batch, but got {list(shape)}"
        )
    sliding = Sliding(kernel, steps, pads, gaps, ceil_mode)
    pooled = sliding.pooled(shape)
    if any(size < 1 for size in pooled):
        raise RuntimeError(f"{function}: an input of shape {list(shape)} is too small. Its output would be {pooled}")
    return Sliding([1, *kernel], [1, *steps], [0, *pads], [1, *gaps], ceil_mode) if axes == 1 else sliding
