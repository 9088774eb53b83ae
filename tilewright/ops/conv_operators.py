"""The operators behind convolution, of images or volumes. Its three passes are each other's derivatives.

A transposed convolution is the input's gradient, with a bias and an activation.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.dense.conv import geometry, passes
from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.kernels.shared.layout import memory_format, prefers_channels_last
from tilewright.ops.elementwise import sum_to_shape
from tilewright.ops.epilogue import saved_for_activation, through_activation
from tilewright.ops.formats import to_channels_last
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

# Stride, padding before and after each axis, dilation and groups.
Settings = tuple[Sequence[int], Sequence[int], Sequence[int], int]
_SETTINGS = "SymInt[] stride, SymInt[] padding, SymInt[] dilation, SymInt groups"


def forward_for(x: Tensor) -> Any:
    return _forward_3d if x.dim() == 5 else _forward_2d


def _check_settings(kernel: Sequence[int], settings: Settings) -> None:
    stride, padding, dilation, groups = settings
    if any(value <= 0 for value in (*stride, *dilation, groups)) or any(side < 0 for side in padding[::2]):
        raise RuntimeError(
            "convolution: stride, dilation and groups must be positive and padding must not be negative, "
            f"but they are {list(stride)}, {list(dilation)}, {groups} and {list(padding[::2])}"
        )
    if kernel[0] < groups or kernel[0] % groups != 0:
        raise RuntimeError(f"convolution: the weight's {kernel[0]} channels cannot be split into groups={groups}")


def _check_input(image: Sequence[int], kernel: Sequence[int], groups: int, channels: int) -> None:
    if image[1] != channels:
        raise RuntimeError(
            f"convolution: given groups={groups} and a weight of size {list(kernel)}, expected the input {list(image)} "
            f"to have {channels} channels, but got {image[1]}"
        )
    if any(size == 0 for size in kernel[2:]) or (image[0] != 0 and image[1] != 0 and any(n == 0 for n in image[2:])):
        raise RuntimeError(
            f"convolution: the input {list(image)} and the weight {list(kernel)} need a height and a width"
        )


def _axes(image: Sequence[int], kernel: Sequence[int], settings: Settings) -> Iterator[tuple[int, ...]]:
    """Of each axis: its size, its whole padding, its taps, its stride and its dilation."""
    stride, padding, dilation, _ = settings
    both_sides = [before + after for before, after in zip(padding[::2], padding[1::2], strict=True)]
    return zip(image[2:], both_sides, kernel[2:], stride, dilation, strict=True)


def _output_size(image: Sequence[int], kernel: Sequence[int], settings: Settings) -> tuple[int, ...]:
    """Also checks the sizes."""
    _, padding, dilation, groups = settings
    _check_settings(kernel, settings)
    _check_input(image, kernel, groups, kernel[1] * groups)
    sizes = [geometry.output_length(size + pad, *rest) for size, pad, *rest in _axes(image, kernel, settings)]
    if any(size <= 0 for size in sizes):
        raise RuntimeError(
            f"convolution: the kernel {list(kernel[2:])} with dilation {list(dilation)} is larger than "
            f"the input {list(image[2:])} with padding {list(padding[::2])}"
        )
    return image[0], kernel[0], *sizes


def _transposed_size(image: Sequence[int], kernel: Sequence[int], settings: Settings) -> tuple[int, ...]:
    _, padding, _, groups = settings
    _check_settings(kernel, settings)
    _check_input(image, kernel, groups, kernel[0])
    axes = _axes(image, kernel, settings)
    sizes = [(size - 1) * step + gap * (taps - 1) + 1 - pad for size, pad, taps, step, gap in axes]
    if any(size <= 0 for size in sizes):
        raise RuntimeError(
            f"convolution: the input {list(image[2:])} is too small for the padding {list(padding[::2])}. "
            f"Its output would be {sizes}"
        )
    return image[0], kernel[1] * groups, *sizes


def _read_weight(weight: Spec, copy: Spec | None) -> Spec:
    if copy is not None and copy.shape != weight.shape:
        raise RuntimeError(f"convolution: the weight has size {list(weight.shape)}, but its copy {list(copy.shape)}")
    return weight if copy is None else copy


def _check_grad(grad: Spec, image: Sequence[int], kernel: Sequence[int], settings: Settings) -> None:
    if grad.shape != (expected := _output_size(image, kernel, settings)):
        raise RuntimeError(f"convolution: expected a gradient of size {list(expected)}, but got {list(grad.shape)}")


def _empty(plan: Plan, size: Sequence[int], dtype: torch.dtype, channels_last: bool) -> Spec:
    return plan.empty(size, dtype, memory_format(channels_last, len(size)))


def _plan_layer(
    plan: Plan, transposes: bool, x: Spec, weight: Spec, bias: Spec | None, copy: Spec | None, *options: Any
) -> Iterator[tuple[Spec, Spec]]:
    stride, padding, dilation, groups, activation, keep, channels_last = options
    size = (_transposed_size if transposes else _output_size)(x.shape, weight.shape, options[:4])
    if bias is not None and bias.shape != (size[1],):
        raise RuntimeError(f"convolution: expected a bias of size [{size[1]}], but got {list(bias.shape)}")
    weight, out = _read_weight(weight, copy), _empty(plan, size, x.dtype, channels_last)
    pre = _empty(plan, size, x.dtype, channels_last) if keep else plan.empty((0,), x.dtype)
    yield out, pre
    window = geometry.window(size if transposes else x.shape, weight.shape, stride, padding, dilation)
    epilogue = Epilogue(out, pre if keep else None, bias, activation)
    (passes.input_grad if transposes else passes.forward)(plan, x, weight, window, groups, epilogue)


@planned
def _plan_forward(plan: Plan, *arguments: Any) -> Iterator[tuple[Spec, Spec]]:
    return _plan_layer(plan, False, *arguments)


@planned
def _plan_transposed(plan: Plan, *arguments: Any) -> Iterator[tuple[Spec, Spec]]:
    return _plan_layer(plan, True, *arguments)


@planned
def _plan_input_grad(plan: Plan, grad: Spec, weight: Spec, copy: Spec | None, *options: Any) -> Iterator[Spec]:
    stride, padding, dilation, groups, size, channels_last = options
    yield (out := _empty(plan, size, grad.dtype, channels_last))
    _check_grad(grad, size, weight.shape, (stride, padding, dilation, groups))
    window = geometry.window(size, weight.shape, stride, padding, dilation)
    passes.input_grad(plan, grad, _read_weight(weight, copy), window, groups, Epilogue(out))


@planned
def _plan_weight_grad(plan: Plan, grad: Spec, x: Spec, *options: Any) -> Iterator[Spec]:
    stride, padding, dilation, groups, size, channels_last, dtype = options
    yield (out := _empty(plan, size, dtype, channels_last))
    _check_grad(grad, x.shape, size, (stride, padding, dilation, groups))
    passes.weight_grad(plan, grad, x, geometry.window(x.shape, size, stride, padding, dilation), groups, out)


def _save_forward(ctx: Any, output: tuple[Tensor, Tensor], *args: Any) -> None:
    x, weight, bias, copy, *ctx.settings, ctx.activation, keep, _ = args
    saved = saved_for_activation(ctx.activation, keep, *output)
    ctx.save_for_backward(x, weight, bias if ctx.activation and saved is None else None, copy, saved)


def _through_epilogue(
    ctx: Any, operator: Any, tensors: Sequence[Any], grad_out: Tensor | None, grad_pre: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    """The gradients of the product and of the bias."""
    x, weight, bias, copy, saved = tensors

    def recompute() -> Tensor:
        return operator(x, weight, bias, copy, *ctx.settings, None, False, True)[0]

    grad = through_activation(ctx.activation, grad_out, grad_pre, saved, recompute)
    return product_and_bias_grads(grad, *ctx.needs_input_grad[:3])


def product_and_bias_grads(
    grad: Tensor, needs_x: bool, needs_weight: bool, needs_bias: bool
) -> tuple[Tensor, Tensor | None]:
    if needs_x and needs_weight and not prefers_channels_last(grad):
        # Both gradients read it channels-last, so it is repacked once.
        grad = to_channels_last(grad)
    return grad, sum_to_shape(grad, (grad.shape[1], *[1] * (grad.dim() - 2))).view(-1) if needs_bias else None


def _differentiate_forward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, _, copy, _ = saved = ctx.saved_tensors
    grad, grad_bias = _through_epilogue(ctx, forward_for(x), saved, *grads)
    return (
        _grad_of_input(grad, weight, copy, x, ctx.settings) if ctx.needs_input_grad[0] else None,
        _grad_of_weight(grad, x, weight, ctx.settings) if ctx.needs_input_grad[1] else None,
        grad_bias,
    )


def _differentiate_transposed(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, _, copy, _ = saved = ctx.saved_tensors
    grad, grad_bias = _through_epilogue(ctx, transposed, saved, *grads)
    return (
        _plain(grad, weight, copy, ctx.settings, prefers_channels_last(x)) if ctx.needs_input_grad[0] else None,
        _grad_of_weight(x, grad, weight, ctx.settings) if ctx.needs_input_grad[1] else None,
        grad_bias,
    )


def _plain(x: Tensor, weight: Tensor, copy: Tensor | None, settings: Settings, channels_last: bool = True) -> Tensor:
    return forward_for(x)(x, weight, None, copy, *settings, None, False, channels_last)[0]


def _grad_of_input(grad: Tensor, weight: Tensor, copy: Tensor | None, x: Tensor, settings: Settings) -> Tensor:
    return input_grad(grad, weight, copy, *settings, x.shape, prefers_channels_last(x))


def _grad_of_weight(grad: Tensor, x: Tensor, weight: Tensor, settings: Settings) -> Tensor:
    return weight_grad(grad, x, *settings, weight.shape, prefers_channels_last(weight), weight.dtype)


def _save_input_grad(ctx: Any, output: Tensor, *args: Any) -> None:
    grad, weight, copy, *ctx.settings, _size, _channels_last = args
    ctx.save_for_backward(grad, weight, copy)


def _differentiate_input_grad(ctx: Any, x: Tensor) -> tuple[Tensor | None, ...]:
    grad, weight, copy = ctx.saved_tensors
    return (
        _plain(x, weight, copy, ctx.settings) if ctx.needs_input_grad[0] else None,
        _grad_of_weight(grad, x, weight, ctx.settings) if ctx.needs_input_grad[1] else None,
    )


def _save_weight_grad(ctx: Any, output: Tensor, *args: Any) -> None:
    grad, x, *ctx.settings, _size, _channels_last, _dtype = args
    ctx.save_for_backward(grad, x)


def _differentiate_weight_grad(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    grad, x = ctx.saved_tensors
    weight = weight.to(x.dtype)
    return (
        _plain(x, weight, None, ctx.settings) if ctx.needs_input_grad[0] else None,
        _grad_of_input(grad, weight, None, x, ctx.settings) if ctx.needs_input_grad[1] else None,
    )


def _define_layer(name: str, run: Any, backward: Any) -> Any:
    """With `keep`, the second result is the activation's input. `copy` is read in place of the weight."""
    schema = (
        f"{name}(Tensor x, Tensor weight, Tensor? bias, Tensor? copy, {_SETTINGS}, str? activation, bool keep, "
        "bool channels_last) -> (Tensor, Tensor)"
    )
    return define(schema, run=run, save=_save_forward, backward=backward)


_forward_2d = _define_layer("conv2d", _plan_forward, _differentiate_forward)
_forward_3d = _define_layer("conv3d", _plan_forward, _differentiate_forward)
transposed = _define_layer("conv_transpose", _plan_transposed, _differentiate_transposed)
input_grad = define(
    f"conv_input_grad(Tensor grad, Tensor weight, Tensor? copy, {_SETTINGS}, SymInt[] size, bool channels_last) "
    "-> Tensor",
    run=_plan_input_grad,
    save=_save_input_grad,
    backward=_differentiate_input_grad,
)
weight_grad = define(
    f"conv_weight_grad(Tensor grad, Tensor x, {_SETTINGS}, SymInt[] size, bool channels_last, ScalarType dtype) "
    "-> Tensor",
    run=_plan_weight_grad,
    save=_save_weight_grad,
    backward=_differentiate_weight_grad,
)
