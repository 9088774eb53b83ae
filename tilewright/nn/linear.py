"""The linear layer."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.ops.checks import check_activation
from tilewright.ops.gemm import linear


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with an optional activation fused into it."""

    activation: str | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        activation: str | None = None,
    ) -> None:
        check_activation("Linear", activation)
        super().__init__(in_features, out_features, bias, device, dtype)
        self.activation = activation

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.activated(input, self.activation)

    def activated(self, input: torch.Tensor, activation: str | None) -> torch.Tensor:
        """The layer with this activation in place of its own."""
        return linear(input, self.weight, self.bias, activation=activation)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation!r}" if self.activation else "")
