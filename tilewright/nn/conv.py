"""Convolution layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.nn.fused_activation import Twin, WithActivation
from tilewright.ops.conv import conv1d, conv2d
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


class _ConvolutionAct(_Convolution, WithActivation):
    def forward(self: Any, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)


class Conv1dAct(_ConvolutionAct):
    """A convolution with an activation fused into it. It is what `Conv1d(..., activation=...)` gives."""

    _twin = torch.nn.Conv1d
    _convolve = staticmethod(conv1d)


class Conv2dAct(_ConvolutionAct):
    """A convolution with an activation fused into it. It is what `Conv2d(..., activation=...)` gives."""

    _twin = torch.nn.Conv2d
    _convolve = staticmethod(conv2d)


class Conv1d(_Convolution, Twin, torch.nn.Conv1d):
    """`torch.nn.Conv1d`. With an activation, the result is a `Conv1dAct`."""

    _sibling = Conv1dAct
    _convolve = staticmethod(conv1d)


class Conv2d(_Convolution, Twin, torch.nn.Conv2d):
    """`torch.nn.Conv2d`. With an activation, the result is a `Conv2dAct`."""

    _sibling = Conv2dAct
    _convolve = staticmethod(conv2d)
