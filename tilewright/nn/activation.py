"""Activation modules."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.nn.deferring import as_twin, is_foreign
from tilewright.ops import activations
from tilewright.ops.checks import check_activation


class ReLU(torch.nn.ReLU):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.ReLU, input)
        return activations.relu(input, self.inplace)


class ReLU6(torch.nn.ReLU6):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.ReLU6, input)
        return activations.relu6(input, self.inplace)


class LeakyReLU(torch.nn.LeakyReLU):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.LeakyReLU, input)
        return activations.leaky_relu(input, self.negative_slope, self.inplace)


class GELU(torch.nn.GELU):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.GELU, input)
        return activations.gelu(input, self.approximate)


class SiLU(torch.nn.SiLU):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.SiLU, input)
        return activations.silu(input, self.inplace)


class Sigmoid(torch.nn.Sigmoid):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.Sigmoid, input)
        return activations.sigmoid(input)


class Tanh(torch.nn.Tanh):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.Tanh, input)
        return activations.tanh(input)


class ELU(torch.nn.ELU):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.ELU, input)
        return activations.elu(input, self.alpha, self.inplace)


class Hardsigmoid(torch.nn.Hardsigmoid):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.Hardsigmoid, input)
        return activations.hardsigmoid(input, self.inplace)


class Hardswish(torch.nn.Hardswish):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.Hardswish, input)
        return activations.hardswish(input, self.inplace)


class Mish(torch.nn.Mish):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.Mish, input)
        return activations.mish(input, self.inplace)


class Softplus(torch.nn.Softplus):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.Softplus, input)
        return activations.softplus(input, self.beta, self.threshold)


class QuickGELU(torch.nn.Module):
    """`input * sigmoid(1.702 * input)`."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.quick_gelu(input)


class SwiGLU(torch.nn.Module):
    """`silu(gate) * up`."""

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return activations.swiglu(gate, up)


class GeGLU(torch.nn.Module):
    """`gelu(gate, approximate) * up`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return activations.geglu(gate, up, approximate=self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"


class BiasAct(torch.nn.Module):
    """`activation(x + bias + residual)`. The bias starts at zero, and has a shape such as `features` or `(C, 1, 1)`."""

    def __init__(
        self,
        shape: int | tuple[int, ...],
        activation: str | None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_activation("BiasAct", activation)
        self.activation = activation
        self.bias = torch.nn.Parameter(torch.zeros(shape, device=device, dtype=dtype))

    def reset_parameters(self) -> None:
        torch.nn.init.zeros_(self.bias)

    def forward(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor:
        return activations.bias_act(x, self.bias, self.activation, residual=residual)

    def extra_repr(self) -> str:
        return f"{tuple(self.bias.shape)}, activation={self.activation!r}"
