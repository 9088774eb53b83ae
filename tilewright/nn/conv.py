"""Convolution layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.conv import _ConvNd

from tilewright.ops.checks import check_activation
from tilewright.ops.conv import conv1d, conv2d


class _Convolution(_ConvNd):
    activation: str | None = None
    _convolve: Callable[..., Tensor]

    # `torch.nn.utils.skip_init` looks for a parameter named `device`.
    def __init__(self, *args: Any, device: Any = None, activation: str | None = None, **keywords: Any) -> None:
        check_activation(type(self).__name__, activation)
        super().__init__(*args, **(keywords if device is None else keywords | {"device": device}))
        self.activation = activation

    def activated(self, input: Tensor, activation: str | None) -> Tensor:
        """The layer with this activation in place of its own."""
        return self._apply_weights(input, self.weight, self.bias, activation)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._apply_weights(input, weight, bias, self.activation)

    def _apply_weights(self, input: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input = torch.nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = 0
        settings = (self.stride, padding, self.dilation, self.groups)
        return self._convolve(input, weight, bias, *settings, activation=activation)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation!r}" if self.activation else "")


class Conv1d(_Convolution, torch.nn.Conv1d):
    """`torch.nn.Conv1d`, with an optional activation fused into it."""

    _convolve = staticmethod(conv1d)


class Conv2d(_Convolution, torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with an optional activation fused into it."""

    _convolve = staticmethod(conv2d)
