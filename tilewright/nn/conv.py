"""Convolution layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.nn.deferring import as_twin, is_foreign
from tilewright.nn.fused_activation import Twin, WithActivation
from tilewright.ops import conv
from tilewright.runtime.torch_private import padding_by_side


class _Convolution(torch.nn.Module):
    activation: str | None
    _convolve: Callable[..., Tensor]

    def activated(self: Any, input: Tensor, activation: str | None) -> Tensor:
        """The layer with this activation in place of its own."""
        return self._apply_weights(input, self.weight, self.bias, activation)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._apply_weights(input, weight, bias, self.activation)

    def _apply_weights(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = torch.nn.functional.pad(input, padding_by_side(self), mode=self.padding_mode)
            padding = 0
        settings = (self.stride, padding, self.dilation, self.groups)
        return self._convolve(input, weight, bias, *settings, activation=activation)


class _PlainConvolution(Twin, _Convolution):
    def _conv_forward(self: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The twin's forward pass comes here too, and so does that of a subclass which changes the weight."""
        if is_foreign(self, input):
            return self._sibling._twin._conv_forward(self, input, weight, bias)
        return super()._conv_forward(input, weight, bias)


class _ConvolutionAct(_Convolution, WithActivation):
    def forward(self: Any, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class _Transposed(torch.nn.Module):
    activation: str | None
    _convolve: Callable[..., Tensor]

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return self.activated(input, self.activation, output_size)

    def activated(self: Any, input: Tensor, activation: str | None, output_size: list[int] | None = None) -> Tensor:
        """The layer with this activation in place of its own."""
        if self.padding_mode != "zeros":
            raise ValueError(f"Only `zeros` padding mode is supported for {type(self).__name__}")
        output_padding = self.output_padding if output_size is None else _padding_to_reach(self, input, output_size)
        settings = self.stride, self.padding, output_padding, self.groups, self.dilation
        return self._convolve(input, self.weight, self.bias, *settings, activation=activation)


class _PlainTransposed(_Transposed, Twin):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, self._sibling._twin, input, *([] if output_size is None else [output_size]))
        return super().forward(input, output_size)


def _padding_to_reach(layer: Any, input: Tensor, output_size: list[int]) -> list[int]:
    """The output padding of a transposed layer. `output_size` may start with the batch and the channels."""
    axes = len(layer.kernel_size)
    if len(output_size) not in (axes, input.dim()):
        raise ValueError(f"output_size must have {axes} or {input.dim()} elements, but got {list(output_size)}")
    windows = zip(input.shape[-axes:], layer.stride, layer.padding, layer.dilation, layer.kernel_size, strict=True)
    least = [(size - 1) * step - 2 * pad + gap * (taps - 1) + 1 for size, step, pad, gap, taps in windows]
    extras = [wanted - size for wanted, size in zip(output_size[-axes:], least, strict=True)]
    if not all(0 <= extra < step for extra, step in zip(extras, layer.stride, strict=True)):
        most = [size + step - 1 for size, step in zip(least, layer.stride, strict=True)]
        raise ValueError(
            f"requested an output size of {list(output_size)}, but valid sizes range from {least} to {most}"
        )
    return extras


class Conv1dAct(_ConvolutionAct):
    """With an activation fused into it. It is what `Conv1d(..., activation=...)` gives."""

    _twin = torch.nn.Conv1d
    _convolve = staticmethod(conv.conv1d)


class Conv1d(_PlainConvolution, torch.nn.Conv1d):
    """`torch.nn.Conv1d`. With an activation, the result is a `Conv1dAct`."""

    _sibling = Conv1dAct
    _convolve = staticmethod(conv.conv1d)


class Conv2dAct(_ConvolutionAct):
    """With an activation fused into it. It is what `Conv2d(..., activation=...)` gives."""

    _twin = torch.nn.Conv2d
    _convolve = staticmethod(conv.conv2d)


class Conv2d(_PlainConvolution, torch.nn.Conv2d):
    """`torch.nn.Conv2d`. With an activation, the result is a `Conv2dAct`."""

    _sibling = Conv2dAct
    _convolve = staticmethod(conv.conv2d)


class Conv3dAct(_ConvolutionAct):
    """With an activation fused into it. It is what `Conv3d(..., activation=...)` gives."""

    _twin = torch.nn.Conv3d
    _convolve = staticmethod(conv.conv3d)


class Conv3d(_PlainConvolution, torch.nn.Conv3d):
    """`torch.nn.Conv3d`. With an activation, the result is a `Conv3dAct`."""

    _sibling = Conv3dAct
    _convolve = staticmethod(conv.conv3d)


class ConvTranspose1dAct(_Transposed, WithActivation):
    """With an activation fused into it. It is what `ConvTranspose1d(..., activation=...)` gives."""

    _twin = torch.nn.ConvTranspose1d
    _convolve = staticmethod(conv.conv_transpose1d)


class ConvTranspose1d(_PlainTransposed, torch.nn.ConvTranspose1d):
    """`torch.nn.ConvTranspose1d`. With an activation, the result is a `ConvTranspose1dAct`."""

    _sibling = ConvTranspose1dAct
    _convolve = staticmethod(conv.conv_transpose1d)


class ConvTranspose2dAct(_Transposed, WithActivation):
    """With an activation fused into it. It is what `ConvTranspose2d(..., activation=...)` gives."""

    _twin = torch.nn.ConvTranspose2d
    _convolve = staticmethod(conv.conv_transpose2d)


class ConvTranspose2d(_PlainTransposed, torch.nn.ConvTranspose2d):
    """`torch.nn.ConvTranspose2d`. With an activation, the result is a `ConvTranspose2dAct`."""

    _sibling = ConvTranspose2dAct
    _convolve = staticmethod(conv.conv_transpose2d)


class ConvTranspose3dAct(_Transposed, WithActivation):
    """With an activation fused into it. It is what `ConvTranspose3d(..., activation=...)` gives."""

    _twin = torch.nn.ConvTranspose3d
    _convolve = staticmethod(conv.conv_transpose3d)


class ConvTranspose3d(_PlainTransposed, torch.nn.ConvTranspose3d):
    """`torch.nn.ConvTranspose3d`. With an activation, the result is a `ConvTranspose3dAct`."""

    _sibling = ConvTranspose3dAct
    _convolve = staticmethod(conv.conv_transpose3d)
