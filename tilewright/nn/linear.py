"""The linear layer."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.nn.fused_activation import Twin, WithActivation
from tilewright.ops.gemm import linear


class _Product(torch.nn.Module):
    activation: str | None
    weight: torch.Tensor
    bias: Any

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.activated(input, self.activation)

    def activated(self, input: torch.Tensor, activation: str | None) -> torch.Tensor:
        """The layer with this activation in place of its own."""
        return linear(input, self.weight, self.bias, activation=activation)


class LinearAct(_Product, WithActivation):
    """A linear layer with an activation fused into it. It is what `Linear(..., activation=...)` gives."""

    _twin = torch.nn.Linear


class Linear(Twin, _Product, torch.nn.Linear):
    """`torch.nn.Linear`. With an activation, the result is a `LinearAct`."""

    _sibling = LinearAct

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
        super().__init__(in_features, out_features, bias, device, dtype, activation=activation)
