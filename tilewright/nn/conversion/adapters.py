"""Forward passes to put in front of a class that has no twin of ours."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.ops import activations
from tilewright.ops.gemm import linear


class TransposedLinear(torch.nn.Module):
    """Hugging Face's `Conv1D`: a linear layer whose weight is (inputs, outputs)."""

    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return self.activated(x, None)

    def activated(self, input: Tensor, activation: str | None) -> Tensor:
        return linear(input, self.weight.t(), self.bias, activation=activation)


class ExactGelu(torch.nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return activations.gelu(input)


class TanhGelu(torch.nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return activations.gelu(input, "tanh")


class Silu(torch.nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return activations.silu(input)


class QuickGelu(torch.nn.Module):
    def forward(self, input: Tensor) -> Tensor:
        return activations.quick_gelu(input)


class OverNestedRows(torch.nn.Module):
    """For a layer that treats each token alone. In inference, `TransformerEncoder` nests a padded batch by itself."""

    def forward(self, input: Tensor) -> Tensor:
        if not input.is_nested or input.layout != torch.strided:
            return super().forward(input)
        sequences = input.unbind()
        rows = super().forward(torch.cat(sequences))
        return torch.nested.as_nested_tensor(list(rows.split([len(each) for each in sequences])))
