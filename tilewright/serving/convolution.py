"""Convolutions of one to three dimensions, transposed or not. PyTorch sends them all through two operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.ops import conv_operators as operators
from tilewright.runtime.torch_private import conv_backend, conv_memory_format
from tilewright.serving.registry import SLOWER, require, require_floats, require_size, require_valid, serves

Sizes = Sequence[int]
_MANY_PIXELS = 2048


class _Layer(NamedTuple):
    """A signal has become an image one row high."""

    x: Tensor
    weight: Tensor
    settings: operators.Settings
    channels_last: bool


def _layer(
    x: Tensor, weight: Tensor, bias: Tensor | None,
    stride: Sizes, padding: Sizes, dilation: Sizes, transposed: bool, output_padding: Sizes, groups: int,
) -> _Layer:  # fmt: skip
    axes = weight.dim() - 2
    require_valid(1 <= axes <= 3 and x.dim() == weight.dim() and weight.numel())
    positions = x.numel() // max(x.shape[1], 1)
    stride, padding, dilation, extra = (_for_each(axes, each) for each in (stride, padding, dilation, output_padding))
    require_size("convolution", positions * weight.numel() // (1 if transposed else max(stride[0], 1) ** axes))
    require_floats(x, weight, bias)
    require_valid(all(0 <= more < max(step, gap) for more, step, gap in zip(extra, stride, dilation, strict=True)))
    require_valid(transposed or not any(extra))
    if axes == 1:
        x, weight = x.contiguous().unsqueeze(2), weight.unsqueeze(2)
        stride, padding, dilation, extra = [1, *stride], [0, *padding], [1, *dilation], [0, *extra]
    # The result's format depends on which of its kernels PyTorch would run.
    backend = conv_backend(x, weight, bias, stride, padding, dilation, transposed, extra, groups)
    require(
        not (backend.name.startswith("Mkldnn") and not transposed and _is_slower(x, weight, stride, groups)), SLOWER
    )
    channels_last = conv_memory_format(x, weight, backend) != torch.contiguous_format
    sides = [side for pad, more in zip(padding, extra, strict=True) for side in (pad, pad - more)]
    return _Layer(x, weight, (stride, sides, dilation, groups), channels_last)


def _is_slower(x: Tensor, weight: Tensor, stride: Sizes, groups: int) -> bool:
    """Than oneDNN. These layers have short sums or narrow results, and enough pixels for that to count."""
    (outputs, depth), taps, is_strided = weight.shape[:2], weight.shape[2:].numel(), max(stride) > 1
    if x.numel() < _MANY_PIXELS * x.shape[1]:
        return False
    if groups > 1:
        return 8 <= depth <= 32 or (depth == 1 and taps <= 9 and is_strided and x.itemsize == 4)
    if depth <= 4:
        return depth > 1 and (outputs < 64 or x.itemsize == 2)
    return taps > 1 and (min(depth, outputs) <= 32 or (x.dim() == 5 and not is_strided))


def _for_each(axes: int, numbers: Sizes) -> list[int]:
    require_valid(len(numbers) in (1, axes))
    return list(numbers) * (axes // len(numbers))


@serves("convolution")
def convolution(
    input: Tensor, weight: Tensor, bias: Tensor | None,
    stride: Sizes, padding: Sizes, dilation: Sizes, transposed: bool, output_padding: Sizes, groups: int,
) -> Tensor:  # fmt: skip
    layer = _layer(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    operator = operators.transposed if transposed else operators.forward_for(layer.x)
    out = operator(layer.x, layer.weight, bias, None, *layer.settings, None, False, layer.channels_last)[0]
    return out.squeeze(2) if input.dim() == 3 else out


@serves("convolution_backward")
def convolution_backward(
    grad: Tensor, input: Tensor, weight: Tensor, bias_sizes: Sizes | None,
    stride: Sizes, padding: Sizes, dilation: Sizes, transposed: bool, output_padding: Sizes, groups: int,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:  # fmt: skip
    x, filters, settings, channels_last = _layer(
        input, weight, None, stride, padding, dilation, transposed, output_padding, groups
    )
    require_floats(input, grad)
    require_valid(grad.dim() == input.dim())
    grad, dbias = operators.product_and_bias_grads(grad.unsqueeze(2) if input.dim() == 3 else grad, *wanted)
    dx = dweight = None
    if wanted[0] and transposed:
        dx = operators.forward_for(grad)(grad, filters, None, None, *settings, None, False, channels_last)[0]
        require_valid(dx.shape == x.shape)
    elif wanted[0]:
        dx = operators.input_grad(grad, filters, None, *settings, x.shape, channels_last)
    if wanted[1]:
        pair = (x, grad) if transposed else (grad, x)
        dweight = operators.weight_grad(*pair, *settings, filters.shape, channels_last, weight.dtype)
    if input.dim() == 3:
        dx, dweight = (None if each is None else each.squeeze(2) for each in (dx, dweight))
    return dx, dweight, dbias
