"""Forward passes to put in front of a class that has no twin of ours."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.nn.deferring import is_foreign
from tilewright.ops import activations
from tilewright.ops.elementwise import PLAIN
from tilewright.ops.gemm import linear

# Of timm's classes that take `inplace`, those whose function of ours does too.
_WORK_IN_PLACE = ("silu", "hardswish", "hardsigmoid")


class TransposedLinear(torch.nn.Module):
    """Hugging Face's `Conv1D`: a linear layer whose weight is (inputs, outputs)."""

    weight: Tensor
    bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if is_foreign(self, x) else self.activated(x, None)

    def activated(self, input: Tensor, activation: str | None) -> Tensor:
        return linear(input, self.weight.t(), self.bias, activation=activation)


class _Activation(torch.nn.Module):
    _name: str

    def forward(self, input: Tensor) -> Tensor:
        in_place = vars(self).get("inplace")
        if is_foreign(self, input) or (in_place and self._name not in _WORK_IN_PLACE):
            return super().forward(input)
        if in_place:
            return getattr(activations, self._name)(input, inplace=True)
        return PLAIN[self._name](input)


class ExactGelu(_Activation):
    _name = "gelu"


class TanhGelu(_Activation):
    _name = "gelu_tanh"


class Silu(_Activation):
    _name = "silu"


class QuickGelu(_Activation):
    _name = "quick_gelu"


class Mish(_Activation):
    _name = "mish"


class Sigmoid(_Activation):
    _name = "sigmoid"


class Tanh(_Activation):
    _name = "tanh"


class Hardswish(_Activation):
    _name = "hardswish"


class Hardsigmoid(_Activation):
    _name = "hardsigmoid"


ACTIVATIONS = (ExactGelu, TanhGelu, Silu, QuickGelu, Mish, Sigmoid, Tanh, Hardswish, Hardsigmoid)


class OverNestedRows(torch.nn.Module):
    """For a layer that treats each token alone. In inference, `TransformerEncoder` nests a padded batch by itself."""

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, torch.fx.Proxy) or not input.is_nested or input.layout != torch.strided:
            return super().forward(input)
        sequences = input.unbind()
        rows = super().forward(torch.cat(sequences))
        return torch.nested.as_nested_tensor(list(rows.split([len(each) for each in sequences])))
