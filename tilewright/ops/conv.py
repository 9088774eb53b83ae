"""Convolution. Its three passes are operators whose derivatives are each other. A 1D image is one row high."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewright.kernels.dense.conv import geometry, passes
from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.kernels.shared.layout import memory_format, prefers_channels_last
from tilewright.ops.checks import is_integer, pair
from tilewright.ops.elementwise import sum_to_shape
from tilewright.ops.epilogue import keeps_input, operands, saved_for_activation, through_activation
from tilewright.ops.formats import to_channels_last
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

Tensor = torch.Tensor
# Stride, padding (top, bottom, left, right), dilation and groups.
Settings = tuple[Sequence[int], Sequence[int], Sequence[int], int]
_SETTINGS = "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups"


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv2d`, followed by the activation of that name."""
    x, copy, bias = operands("conv2d", input, weight, bias, activation)
    if x.dim() not in (3, 4) or weight.dim() != 4:
        raise RuntimeError(
            "conv2d: expected a 3D (unbatched) or 4D (batched) input and a 4D weight, "
            f"but got sizes {list(x.shape)} and {list(weight.shape)}"
        )
    images = x if x.dim() == 4 else x.unsqueeze(0)
    stride, dilation = pair("conv2d", "stride", stride), pair("conv2d", "dilation", dilation)
    settings = _settings(weight, stride, padding, dilation, groups)
    channels_last = prefers_channels_last(images) or prefers_channels_last(weight)
    keep = keeps_input(activation, x, weight, bias)
    out = _forward(images, weight, bias, copy, *settings, activation, keep, channels_last)[0]
    return out if x.dim() == 4 else out.squeeze(0)


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv1d`, followed by the activation of that name."""
    x, copy, bias = operands("conv1d", input, weight, bias, activation)
    if x.dim() not in (2, 3) or weight.dim() != 3:
        raise RuntimeError(
            "conv1d: expected a 2D (unbatched) or 3D (batched) input and a 3D weight, "
            f"but got sizes {list(x.shape)} and {list(weight.shape)}"
        )
    images = (x if x.dim() == 3 else x.unsqueeze(0)).unsqueeze(2)
    weight, copy = weight.unsqueeze(2), None if copy is None else copy.unsqueeze(2)
    padding = padding if isinstance(padding, str) else [0, _single("padding", padding)]
    settings = _settings(weight, [1, _single("stride", stride)], padding, [1, _single("dilation", dilation)], groups)
    keep = keeps_input(activation, x, weight, bias)
    out = _forward(images, weight, bias, copy, *settings, activation, keep, False)[0].squeeze(2)
    return out if x.dim() == 3 else out.squeeze(0)


def _single(name: str, value: int | Sequence[int]) -> int:
    if isinstance(value, Sequence) and len(value) != 1:
        raise RuntimeError(f"conv1d: {name} must be one int, but got {value!r}")
    return pair("conv1d", name, value)[0]


def _settings(
    weight: Tensor, stride: list[int], padding: int | Sequence[int] | str, dilation: list[int], groups: int
) -> Settings:
    if not is_integer(groups):
        raise TypeError(f"convolution: groups must be an int, not {type(groups).__name__}")
    return stride, _sides(padding, weight.shape[2:], stride, dilation), dilation, groups


def _sides(
    padding: int | Sequence[int] | str, kernel: Sequence[int], stride: list[int], dilation: list[int]
) -> list[int]:
    if not isinstance(padding, str):
        down, across = pair("conv2d", "padding", padding)
        return [down, down, across, across]
    if padding == "valid":
        return [0, 0, 0, 0]
    if padding != "same":
        raise RuntimeError(f"convolution: invalid padding string {padding!r}. Use 'same' or 'valid'")
    if stride != [1, 1]:
        raise RuntimeError("convolution: padding='same' is not supported for strided convolutions")
    down, across = dilation[0] * (kernel[0] - 1), dilation[1] * (kernel[1] - 1)
    return [down // 2, down - down // 2, across // 2, across - across // 2]


def _output_size(image: Sequence[int], kernel: Sequence[int], settings: Settings) -> tuple[int, ...]:
    """Also checks the sizes."""
    stride, padding, dilation, groups = settings
    if any(value <= 0 for value in (*stride, *dilation, groups)) or any(side < 0 for side in padding):
        raise RuntimeError(
            "convolution: stride, dilation and groups must be positive and padding must not be negative, "
            f"but they are {list(stride)}, {list(dilation)}, {groups} and {list(padding[::2])}"
        )
    if kernel[0] < groups or kernel[0] % groups != 0:
        raise RuntimeError(
            f"convolution: the weight's {kernel[0]} output channels cannot be split into groups={groups}"
        )
    if image[1] != kernel[1] * groups:
        raise RuntimeError(
            f"convolution: given groups={groups} and a weight of size {list(kernel)}, expected the input {list(image)} "
            f"to have {kernel[1] * groups} channels, but got {image[1]}"
        )
    height = geometry.output_length(image[2] + padding[0] + padding[1], kernel[2], stride[0], dilation[0])
    width = geometry.output_length(image[3] + padding[2] + padding[3], kernel[3], stride[1], dilation[1])
    if kernel[2] == 0 or kernel[3] == 0 or (image[0] != 0 and image[1] != 0 and image[2] * image[3] == 0):
        raise RuntimeError(
            f"convolution: the input {list(image)} and the weight {list(kernel)} need a height and a width"
        )
    if height <= 0 or width <= 0:
        raise RuntimeError(
            f"convolution: the kernel {list(kernel[2:])} with dilation {list(dilation)} is larger than "
            f"the input {list(image[2:])} with padding {list(padding[::2])}"
        )
    return image[0], kernel[0], height, width


def _read_weight(weight: Spec, copy: Spec | None) -> Spec:
    if copy is not None and copy.shape != weight.shape:
        raise RuntimeError(f"convolution: the weight has size {list(weight.shape)}, but its copy {list(copy.shape)}")
    return weight if copy is None else copy


def _check_grad(grad: Spec, image: Sequence[int], kernel: Sequence[int], settings: Settings) -> None:
    if grad.shape != (expected := _output_size(image, kernel, settings)):
        raise RuntimeError(f"convolution: expected a gradient of size {list(expected)}, but got {list(grad.shape)}")


@planned
def _plan_forward(
    plan: Plan, x: Spec, weight: Spec, bias: Spec | None, copy: Spec | None, *options: Any
) -> Iterator[tuple[Spec, Spec]]:
    stride, padding, dilation, groups, activation, keep, channels_last = options
    size = _output_size(x.shape, weight.shape, (stride, padding, dilation, groups))
    if bias is not None and bias.shape != (size[1],):
        raise RuntimeError(f"convolution: expected a bias of size [{size[1]}], but got {list(bias.shape)}")
    weight = _read_weight(weight, copy)
    out = plan.empty(size, x.dtype, memory_format(channels_last))
    pre = plan.empty(size, x.dtype, memory_format(channels_last)) if keep else plan.empty((0,), x.dtype)
    yield out, pre
    window = geometry.window(x.shape, weight.shape, stride, padding, dilation)
    passes.forward(plan, x, weight, window, groups, Epilogue(out, pre if keep else None, bias, activation))


@planned
def _plan_input_grad(plan: Plan, grad: Spec, weight: Spec, copy: Spec | None, *options: Any) -> Iterator[Spec]:
    stride, padding, dilation, groups, size, channels_last = options
    yield (out := plan.empty(size, grad.dtype, memory_format(channels_last)))
    _check_grad(grad, size, weight.shape, (stride, padding, dilation, groups))
    window = geometry.window(size, weight.shape, stride, padding, dilation)
    passes.input_grad(plan, grad, _read_weight(weight, copy), window, groups, out)


@planned
def _plan_weight_grad(plan: Plan, grad: Spec, x: Spec, *options: Any) -> Iterator[Spec]:
    stride, padding, dilation, groups, size, channels_last, dtype = options
    yield (out := plan.empty(size, dtype, memory_format(channels_last)))
    _check_grad(grad, x.shape, size, (stride, padding, dilation, groups))
    passes.weight_grad(plan, grad, x, geometry.window(x.shape, size, stride, padding, dilation), groups, out)


def _save_forward(ctx: Any, output: tuple[Tensor, Tensor], *args: Any) -> None:
    x, weight, bias, copy, *ctx.settings, ctx.activation, keep, _ = args
    saved = saved_for_activation(ctx.activation, keep, *output)
    ctx.save_for_backward(x, weight, bias if ctx.activation and saved is None else None, copy, saved)


def _differentiate_forward(ctx: Any, grad_out: Tensor | None, grad_pre: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, bias, copy, saved = ctx.saved_tensors
    needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
    grad = through_activation(
        ctx.activation, grad_out, grad_pre, saved, lambda: _plain(x, weight, bias, copy, ctx.settings)
    )
    if needs_x and needs_weight and not prefers_channels_last(grad):
        # Both gradients read it channels-last, so it is repacked once.
        grad = to_channels_last(grad)
    return (
        _grad_of_input(grad, weight, copy, x, ctx.settings) if needs_x else None,
        _grad_of_weight(grad, x, weight, ctx.settings) if needs_weight else None,
        sum_to_shape(grad, (weight.shape[0], 1, 1)).view(-1) if needs_bias else None,
    )


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, copy: Tensor | None, settings: Settings) -> Tensor:
    return _forward(x, weight, bias, copy, *settings, None, False, True)[0]


def _grad_of_input(grad: Tensor, weight: Tensor, copy: Tensor | None, x: Tensor, settings: Settings) -> Tensor:
    return _input_grad(grad, weight, copy, *settings, x.shape, prefers_channels_last(x))


def _grad_of_weight(grad: Tensor, x: Tensor, weight: Tensor, settings: Settings) -> Tensor:
    return _weight_grad(grad, x, *settings, weight.shape, prefers_channels_last(weight), weight.dtype)


def _save_input_grad(ctx: Any, output: Tensor, *args: Any) -> None:
    grad, weight, copy, *ctx.settings, _size, _channels_last = args
    ctx.save_for_backward(grad, weight, copy)


def _differentiate_input_grad(ctx: Any, x: Tensor) -> tuple[Tensor | None, ...]:
    grad, weight, copy = ctx.saved_tensors
    return (
        _plain(x, weight, None, copy, ctx.settings) if ctx.needs_input_grad[0] else None,
        _grad_of_weight(grad, x, weight, ctx.settings) if ctx.needs_input_grad[1] else None,
    )


def _save_weight_grad(ctx: Any, output: Tensor, *args: Any) -> None:
    grad, x, *ctx.settings, _size, _channels_last, _dtype = args
    ctx.save_for_backward(grad, x)


def _differentiate_weight_grad(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    grad, x = ctx.saved_tensors
    weight = weight.to(x.dtype)
    return (
        _plain(x, weight, None, None, ctx.settings) if ctx.needs_input_grad[0] else None,
        _grad_of_input(grad, weight, None, x, ctx.settings) if ctx.needs_input_grad[1] else None,
    )


# With `keep`, the second result is the activation's input. `copy` is read in place of the weight.
_forward = define(
    f"conv2d(Tensor x, Tensor weight, Tensor? bias, Tensor? copy, {_SETTINGS}, str? activation, bool keep, "
    "bool channels_last) -> (Tensor, Tensor)",
    run=_plan_forward,
    save=_save_forward,
    backward=_differentiate_forward,
)
_input_grad = define(
    f"conv2d_input_grad(Tensor grad, Tensor weight, Tensor? copy, {_SETTINGS}, SymInt[] size, bool channels_last) "
    "-> Tensor",
    run=_plan_input_grad,
    save=_save_input_grad,
    backward=_differentiate_input_grad,
)
_weight_grad = define(
    f"conv2d_weight_grad(Tensor grad, Tensor x, {_SETTINGS}, SymInt[] size, bool channels_last, ScalarType dtype) "
    "-> Tensor",
    run=_plan_weight_grad,
    save=_save_weight_grad,
    backward=_differentiate_weight_grad,
)
