"""The convolution layer."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.ops.checks import check_activation
from tilewright.ops.conv import conv2d


class Conv2d(torch.nn.Conv2d):
    """`torch.nn.Conv2d`, with an optional activation fused into it."""

    activation: str | None = None

    # `torch.nn.utils.skip_init` looks for a parameter named `device`.
    def __init__(self, *args: Any, device: Any = None, activation: str | None = None, **keywords: Any) -> None:
        check_activation("Conv2d", activation)
        super().__init__(*args, **(keywords if device is None else keywords | {"device": device}))
        self.activation = activation

    def _conv_forward(self, input: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input = torch.nn.functional.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode)
            padding = (0, 0)
        return conv2d(input, weight, bias, self.stride, padding, self.dilation, self.groups, activation=self.activation)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation!r}" if self.activation else "")
