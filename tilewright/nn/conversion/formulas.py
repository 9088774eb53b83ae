"""Forward passes for other libraries' norms, activations and gated layers.

Classes with one name differ between models, so none is trusted: `probing` compares a candidate's own forward pass with
each formula's `expected`, in plain PyTorch. A call that a formula cannot take goes to the class's own code.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from tilewright import ops
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.nn.batch_norm import Normalising
from tilewright.nn.conversion import fusion
from tilewright.nn.deferring import is_foreign, is_plain

_EPSILONS = ("variance_epsilon", "eps", "epsilon")
_GATES: dict[str | None, Callable[..., Tensor]] = {
    "silu": ops.swiglu,
    "gelu": ops.geglu,
    "gelu_tanh": lambda gate, up: ops.geglu(gate, up, approximate="tanh"),
}


class Formula(Module):
    """Its static methods also take a module that has not been swapped."""

    # The names of the children that it calls, in each of the sets that it knows.
    _children: ClassVar[tuple[set[str], ...]] = (set(),)

    @staticmethod
    def _expected(layer: Any, x: Tensor) -> Tensor:
        raise NotImplementedError


def epsilon_of(layer: Module) -> Any:
    return next(vars(layer)[name] for name in _EPSILONS if name in vars(layer))


def _takes(layer: Any, x: Tensor) -> bool:
    """Classes differ in the dtype that mixed ones give."""
    return not is_foreign(layer, x) and layer.weight.dtype == x.dtype and layer.weight.shape == x.shape[-1:]


def _followed(layer: Any, y: Tensor) -> Tensor:
    """By the dropout and the activation that timm puts inside a norm."""
    return layer.act(layer.drop(y)) if "act" in layer._modules else y


class RootMeanSquare(Formula):
    _children = (set(), {"drop", "act"})

    def forward(self: Any, x: Tensor) -> Tensor:
        if not _takes(self, x):
            return super().forward(x)
        return _followed(self, ops.rms_norm(x, self.weight.shape, self.weight, epsilon_of(self)))

    @staticmethod
    def _expected(layer: Any, x: Tensor) -> Tensor:
        return _followed(layer, F.rms_norm(x, layer.weight.shape, layer.weight, epsilon_of(layer)))


class OffsetRootMeanSquare(Formula):
    """Its weight is stored less 1, as in Gemma."""

    def forward(self: Any, x: Tensor) -> Tensor:
        if not _takes(self, x):
            return super().forward(x)
        weight = 1 + self.weight.to(accumulator_dtype(x.dtype))
        return ops.rms_norm(x, weight.shape, weight, epsilon_of(self))

    @staticmethod
    def _expected(layer: Any, x: Tensor) -> Tensor:
        return F.rms_norm(x, layer.weight.shape, 1 + layer.weight, epsilon_of(layer))


def _is_torchs_call(layer: Any, x: Tensor) -> bool:
    """These formulas stand for a call of torch's function, and timm's "fast" mode would change its dtype."""
    if is_foreign(layer, x) or vars(layer).get("_fast_norm"):
        return False
    # A class that widens its input itself may have 16-bit parameters beside a float32 input.
    return layer.weight is None or layer.weight.dtype in (x.dtype, accumulator_dtype(x.dtype))


class Layers(Formula):
    _children = (set(), {"drop", "act"})

    def forward(self: Any, x: Tensor) -> Tensor:
        if not _is_torchs_call(self, x):
            return super().forward(x)
        return _followed(self, ops.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps))

    @staticmethod
    def _expected(layer: Any, x: Tensor) -> Tensor:
        return _followed(layer, F.layer_norm(x, layer.normalized_shape, layer.weight, layer.bias, layer.eps))


class Channels(Formula):
    """Layer norm over the channels of images, as in ConvNeXt."""

    _children = (set(), {"drop", "act"})

    def forward(self: Any, x: Tensor) -> Tensor:
        if not _is_torchs_call(self, x) or x.dim() != 4:
            return super().forward(x)
        y = ops.layer_norm(x.permute(0, 2, 3, 1), self.normalized_shape, self.weight, self.bias, self.eps)
        return _followed(self, y.permute(0, 3, 1, 2))

    @staticmethod
    def _expected(layer: Any, x: Tensor) -> Tensor:
        y = F.layer_norm(x.permute(0, 2, 3, 1), layer.normalized_shape, layer.weight, layer.bias, layer.eps)
        return _followed(layer, y.permute(0, 3, 1, 2))


class Groups(Formula):
    _children = (set(), {"drop", "act"})

    def forward(self: Any, x: Tensor) -> Tensor:
        if not _is_torchs_call(self, x):
            return super().forward(x)
        return _followed(self, ops.group_norm(x, self.num_groups, self.weight, self.bias, self.eps))

    @staticmethod
    def _expected(layer: Any, x: Tensor) -> Tensor:
        return _followed(layer, F.group_norm(x, layer.num_groups, layer.weight, layer.bias, layer.eps))


def _inner_activation(layer: Any) -> str | None:
    """Its name, if the norm can absorb it."""
    return fusion.absorbed_activation(layer.act) if fusion.is_unwatched_identity(layer.drop) else None


class BatchesThenActivation(Formula):
    """Timm's `BatchNormAct2d`."""

    _children = ({"drop", "act"},)
    _count_batch = Normalising._count_batch

    def forward(self: Any, x: Tensor) -> Tensor:
        if is_foreign(self, x) or x.dim() != 4:
            return super().forward(x)
        name = _inner_activation(self)
        y = Normalising.activated(self, x, name)
        return _followed(self, y) if name is None else y

    @staticmethod
    def _expected(layer: Any, x: Tensor) -> Tensor:
        return _followed(layer, torch.nn.BatchNorm2d.forward(layer, x))


def _gated(activation: Module, gate: Tensor, up: Tensor) -> Tensor:
    fused = _GATES.get(fusion.absorbed_activation(activation))
    if fused is None or is_foreign(activation, gate) or not is_plain(up):
        return activation(gate) * up
    return fused(gate, up)


class Gated(Formula):
    """Llama's feed-forward layer. The projections are called as modules, so adapters and sharding still apply."""

    _children = ({"gate_proj", "up_proj", "down_proj", "act_fn"},)

    def forward(self: Any, x: Tensor) -> Tensor:
        return self.down_proj(_gated(self.act_fn, self.gate_proj(x), self.up_proj(x)))

    @staticmethod
    def _expected(layer: Any, x: Tensor) -> Tensor:
        return layer.down_proj(layer.act_fn(layer.gate_proj(x)) * layer.up_proj(x))


class JointlyGated(Formula):
    """Phi-3's, in which one projection makes both halves."""

    _children = ({"gate_up_proj", "down_proj", "activation_fn"},)

    def forward(self: Any, x: Tensor) -> Tensor:
        gate, up = self.gate_up_proj(x).chunk(2, -1)
        return self.down_proj(_gated(self.activation_fn, gate, up))

    @staticmethod
    def _expected(layer: Any, x: Tensor) -> Tensor:
        gate, up = layer.gate_up_proj(x).chunk(2, -1)
        return layer.down_proj(layer.activation_fn(gate) * up)


class GatedThenDropped(Formula):
    """T5's, whose last projection may be kept in a wider dtype."""

    _children = ({"wi_0", "wi_1", "wo", "dropout", "act"},)

    def forward(self: Any, x: Tensor) -> Tensor:
        weight: Any = getattr(self.wo, "weight", None)
        if not is_plain(x) or not is_plain(weight):
            return super().forward(x)
        return self.wo(self.dropout(_gated(self.act, self.wi_0(x), self.wi_1(x))).to(weight.dtype))

    @staticmethod
    def _expected(layer: Any, x: Tensor) -> Tensor:
        return layer.wo(layer.dropout(layer.act(layer.wi_0(x)) * layer.wi_1(x)))


NORMS = (RootMeanSquare, OffsetRootMeanSquare, Layers, Channels, Groups, BatchesThenActivation)
GATED = (Gated, JointlyGated, GatedThenDropped)


def absorbed_by(layer: Any) -> Module | None:
    """The activation that this layer would now run inside its own kernel."""
    if issubclass(type(layer), BatchesThenActivation):
        return layer.act if _inner_activation(layer) else None
    children = layer.children() if isinstance(layer, GATED) else ()
    return next((child for child in children if fusion.absorbed_activation(child) in _GATES), None)
