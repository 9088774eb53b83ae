"""Convolutions and their transposes. A 1D image is one row high."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from tilewright.kernels.shared.layout import prefers_channels_last
from tilewright.ops import conv_operators
from tilewright.ops.checks import for_each_axis, is_integer
from tilewright.ops.epilogue import keeps_input, operands

Size = int | Sequence[int]


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv1d`, followed by the activation of that name."""
    return _convolve("conv1d", 1, input, weight, bias, (stride, padding, dilation, groups), activation)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv2d`, followed by the activation of that name."""
    return _convolve("conv2d", 2, input, weight, bias, (stride, padding, dilation, groups), activation)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    *,
    activation: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv3d`, followed by the activation of that name."""
    return _convolve("conv3d", 3, input, weight, bias, (stride, padding, dilation, groups), activation)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    activation: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose1d`, followed by the activation of that name."""
    settings = stride, padding, dilation, groups
    return _convolve("conv_transpose1d", 1, input, weight, bias, settings, activation, output_padding)


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    activation: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose2d`, followed by the activation of that name."""
    settings = stride, padding, dilation, groups
    return _convolve("conv_transpose2d", 2, input, weight, bias, settings, activation, output_padding)


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    *,
    activation: str | None = None,
) -> Tensor:
    """As `torch.nn.functional.conv_transpose3d`, followed by the activation of that name."""
    settings = stride, padding, dilation, groups
    return _convolve("conv_transpose3d", 3, input, weight, bias, settings, activation, output_padding)


def _convolve(
    function: str, axes: int, input: Tensor, weight: Tensor, bias: Tensor | None, settings: tuple[Any, Any, Any, int],
    activation: str | None, output_padding: Size = 0,
) -> Tensor:  # fmt: skip
    x, copy, bias = operands(function, input, weight, bias, activation)
    if x.dim() not in (axes + 1, axes + 2) or weight.dim() != axes + 2:
        raise RuntimeError(
            f"{function}: expected a {axes + 1}D (unbatched) or {axes + 2}D (batched) input and a {axes + 2}D weight, "
            f"but got sizes {list(x.shape)} and {list(weight.shape)}"
        )
    (stride, padding, dilation, groups), transposes = settings, function.startswith("conv_transpose")
    if not is_integer(groups):
        raise TypeError(f"{function}: groups must be an int, not {type(groups).__name__}")
    stride = for_each_axis(function, "stride", stride, axes)
    dilation = for_each_axis(function, "dilation", dilation, axes)
    if isinstance(padding, str) and not transposes:
        sides = _named_sides(function, padding, weight.shape[2:], stride, dilation)
    else:
        sides = _sides(function, padding, output_padding, stride, dilation)
    images = x if x.dim() == axes + 2 else x.unsqueeze(0)
    channels_last = prefers_channels_last(images) or prefers_channels_last(weight)
    if axes == 1:
        images, weight, copy = images.unsqueeze(2), weight.unsqueeze(2), None if copy is None else copy.unsqueeze(2)
        stride, sides, dilation = [1, *stride], [0, 0, *sides], [1, *dilation]
    operator = conv_operators.transposed if transposes else conv_operators.forward_for(images)
    keep = keeps_input(activation, x, weight, bias)
    out = operator(images, weight, bias, copy, stride, sides, dilation, groups, activation, keep, channels_last)[0]
    out = out.squeeze(2) if axes == 1 else out
    return out if x.dim() == axes + 2 else out.squeeze(0)


def _sides(function: str, padding: Size, output_padding: Size, stride: list[int], dilation: list[int]) -> list[int]:
    """The padding before and after each axis. Output padding gives back some of the latter, or more than all."""
    sides: list[int] = []
    pads = for_each_axis(function, "padding", padding, len(stride))
    extras = for_each_axis(function, "output_padding", output_padding, len(stride))
    for pad, extra, step, gap in zip(pads, extras, stride, dilation, strict=True):
        if pad < 0 or extra < 0:
            raise RuntimeError(f"{function}: padding must not be negative, but got {pads if pad < 0 else extras}")
        if extra > 0 and extra >= step and extra >= gap:
            raise RuntimeError(
                f"{function}: output_padding must be smaller than either stride or dilation, "
                f"but they are {extras}, {stride} and {dilation}"
            )
        sides += [pad, pad - extra]
    return sides


def _named_sides(function: str, name: str, kernel: Sequence[int], stride: list[int], dilation: list[int]) -> list[int]:
    if name == "valid":
        return [0, 0] * len(stride)
    if name != "same":
        raise RuntimeError(f"{function}: invalid padding string {name!r}. Use 'same' or 'valid'")
    if any(step != 1 for step in stride):
        raise RuntimeError(f"{function}: padding='same' is not supported for strided convolutions")
    totals = [gap * (taps - 1) for gap, taps in zip(dilation, kernel, strict=True)]
    return [side for total in totals for side in (total // 2, total - total // 2)]
