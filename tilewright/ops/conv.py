"""Convolution. Its three passes are operators whose derivatives are each other. A 1D image is one row high."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tilewright.kernels.dense.conv import geometry, launcher
from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.kernels.shared.layout import empty_in_format, prefers_channels_last
from tilewright.ops.checks import is_integer, pair
from tilewright.ops.elementwise import sum_to_shape
from tilewright.ops.epilogue import keeps_input, operands, saved_for_activation, through_activation
from tilewright.ops.formats import to_channels_last
from tilewright.ops.library import define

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
    """Also checks the sizes, for the real operators and the fake ones."""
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


def _allocate_outputs(x: Tensor, weight: Tensor, bias: Tensor | None, copy: Tensor | None, *rest: Any) -> Any:
    _, keep, channels_last = rest[4:]
    size = _output_size(x.shape, weight.shape, rest[:4])
    if bias is not None and bias.shape != (size[1],):
        raise RuntimeError(f"convolution: expected a bias of size [{size[1]}], but got {list(bias.shape)}")
    _check_copy(weight, copy)
    return empty_in_format(x, size, channels_last), empty_in_format(x, size, channels_last) if keep else x.new_empty(0)


def _check_copy(weight: Tensor, copy: Tensor | None) -> None:
    if copy is not None and copy.shape != weight.shape:
        raise RuntimeError(f"convolution: the weight has size {list(weight.shape)}, but its copy {list(copy.shape)}")


def _check_grad(grad: Tensor, image: Sequence[int], kernel: Sequence[int], settings: Settings) -> None:
    if grad.shape != (expected := _output_size(image, kernel, settings)):
        raise RuntimeError(f"convolution: expected a gradient of size {list(expected)}, but got {list(grad.shape)}")


def _run_forward(x: Tensor, weight: Tensor, bias: Tensor | None, copy: Tensor | None, *rest: Any) -> Any:
    stride, padding, dilation, groups, activation, keep, _ = rest
    out, pre = _allocate_outputs(x, weight, bias, copy, *rest)
    window = geometry.window(x.shape, weight.shape, stride, padding, dilation)
    epilogue = Epilogue(out, pre if keep else None, bias, activation)
    launcher.forward(x, weight if copy is None else copy, window, groups, epilogue)
    return out, pre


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


def _run_input_grad(grad: Tensor, weight: Tensor, copy: Tensor | None, *rest: Any) -> Tensor:
    stride, padding, dilation, groups, size, channels_last = rest
    _check_grad(grad, size, weight.shape, rest[:4])
    _check_copy(weight, copy)
    out, window = (
        empty_in_format(grad, size, channels_last),
        geometry.window(size, weight.shape, stride, padding, dilation),
    )
    launcher.input_grad(grad, weight if copy is None else copy, window, groups, out)
    return out


def _save_input_grad(ctx: Any, output: Tensor, grad: Tensor, weight: Tensor, copy: Tensor | None, *rest: Any) -> None:
    ctx.settings = rest[:4]
    ctx.save_for_backward(grad, weight, copy)


def _differentiate_input_grad(ctx: Any, x: Tensor) -> tuple[Tensor | None, ...]:
    grad, weight, copy = ctx.saved_tensors
    return (
        _plain(x, weight, None, copy, ctx.settings) if ctx.needs_input_grad[0] else None,
        _grad_of_weight(grad, x, weight, ctx.settings) if ctx.needs_input_grad[1] else None,
    )


def _run_weight_grad(grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    stride, padding, dilation, groups, size, channels_last, dtype = rest
    _check_grad(grad, x.shape, size, rest[:4])
    out = empty_in_format(x, size, channels_last, dtype)
    launcher.weight_grad(grad, x, geometry.window(x.shape, size, stride, padding, dilation), groups, out)
    return out


def _save_weight_grad(ctx: Any, output: Tensor, grad: Tensor, x: Tensor, *rest: Any) -> None:
    ctx.settings = rest[:4]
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
    run=_run_forward,
    fake=_allocate_outputs,
    save=_save_forward,
    backward=_differentiate_forward,
)
_input_grad = define(
    f"conv2d_input_grad(Tensor grad, Tensor weight, Tensor? copy, {_SETTINGS}, SymInt[] size, bool channels_last) "
    "-> Tensor",
    run=_run_input_grad,
    fake=lambda grad, *rest: empty_in_format(grad, *rest[-2:]),
    save=_save_input_grad,
    backward=_differentiate_input_grad,
)
_weight_grad = define(
    f"conv2d_weight_grad(Tensor grad, Tensor x, {_SETTINGS}, SymInt[] size, bool channels_last, ScalarType dtype) "
    "-> Tensor",
    run=_run_weight_grad,
    fake=lambda grad, *rest: empty_in_format(grad, *rest[-3:]),
    save=_save_weight_grad,
    backward=_differentiate_weight_grad,
)
