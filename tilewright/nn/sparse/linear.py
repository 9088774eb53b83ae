"""A linear layer that stores, multiplies and trains only some entries of its weight."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.sparse.formats import Sparse, take_apart
from tilewright.ops.sparse.pattern import Pattern, trusted_pattern
from tilewright.ops.sparse.pattern_indices import from_positions
from tilewright.ops.sparse.products import linear

_INDICES = ("crow_indices", "col_indices")
_DERIVED = ("_transposed_crow", "_transposed_col", "_order")


class Linear(torch.nn.Module):
    """`input @ weight.T + bias` for dense inputs. The weight is the parameter `values`, on a fixed pattern.

    Give either a `pattern` of shape (out_features, in_features), or the `density` of one to draw at random. The
    pattern is part of the state dict, so loading replaces it. The number of entries must stay the same.
    """

    crow_indices: Tensor
    col_indices: Tensor
    _transposed_crow: Tensor
    _transposed_col: Tensor
    _order: Tensor | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        pattern: Pattern | None = None,
        density: float | None = None,
    ) -> None:
        super().__init__()
        shape = out_features, in_features
        if min(shape) < 0:
            raise ValueError(f"Linear: the numbers of features cannot be negative, but are {shape[::-1]}")
        if pattern is None and density is not None:
            pattern = _random_pattern(shape, _entry_count(shape, density))
        elif pattern is None or density is not None:
            raise ValueError("Linear needs either pattern= or density=, and not both")
        elif not isinstance(pattern, Pattern):
            raise TypeError(f"Linear: pattern must be a Pattern, not {type(pattern).__name__}")
        if pattern.shape != shape:
            raise ValueError(f"Linear: pattern must be (out_features, in_features), {shape}, not {pattern.shape}")
        self.in_features, self.out_features = in_features, out_features
        self.values = torch.nn.Parameter(torch.empty(pattern.nnz, device=device, dtype=dtype))
        self.bias = torch.nn.Parameter(torch.empty(out_features, device=device, dtype=dtype)) if bias else None
        self._adopt(pattern)
        # Indices do not survive the meta device, so `reset_parameters` brings them back after `to_empty`.
        self._postponed = pattern if self.values.is_meta else None
        self.register_load_state_dict_post_hook(_after_load)
        self.reset_parameters()

    @classmethod
    def from_sparse(cls, weight: Sparse, bias: Tensor | None = None) -> Linear:
        """With copies of a bias, and of a COO or CSR weight or a pair (pattern, values)."""
        with torch.no_grad():
            pattern, values = take_apart("Linear.from_sparse", "weight", weight)
            if len(pattern.shape) != 2 or (bias is not None and bias.shape != pattern.shape[:1]):
                raise ValueError(
                    "Linear.from_sparse needs a weight of (out_features, in_features) and a bias of (out_features,), "
                    f"not {pattern.shape} and {None if bias is None else tuple(bias.shape)}"
                )
            height, width = pattern.shape
            layer = cls(width, height, bias is not None, values.device, values.dtype, pattern=pattern)
            layer.values.copy_(values)
            if layer.bias is not None and bias is not None:
                layer.bias.copy_(bias)
        return layer

    @classmethod
    def from_dense(cls, layer: torch.nn.Linear, density: float | None = None) -> Linear:
        """With copies of a dense layer's nonzero weights, or of the share `density` that is largest in magnitude."""
        if getattr(layer, "activation", None) is not None:
            raise ValueError("Linear.from_dense: the layer has a fused activation, which the sparse one would lose")
        if not isinstance(layer, torch.nn.Linear):
            raise TypeError(f"Linear.from_dense needs a torch.nn.Linear, not {type(layer).__name__}")
        weight = layer.weight.detach()
        shape, flat = tuple(weight.shape), weight.flatten()
        if density is None:
            keys = flat.nonzero()[:, 0]
        else:
            keys = flat.abs().argsort(descending=True, stable=True)[: _entry_count(shape, density)].sort().values
        sparse = cls.from_sparse((trusted_pattern(*from_positions(keys, shape, torch.int64)), flat[keys]), layer.bias)
        sparse.values.requires_grad_(layer.weight.requires_grad)
        if sparse.bias is not None:
            sparse.bias.requires_grad_(layer.bias.requires_grad)
        return sparse.train(layer.training)

    @property
    def pattern(self) -> Pattern:
        """It shares the layer's buffers. `layer.pattern.to_sparse(layer.values)` is the weight."""
        pattern = trusted_pattern(self.crow_indices, self.col_indices, (self.out_features, self.in_features))
        if self._order is not None:
            pattern._transpose = (self._transposed_crow, self._transposed_col, self._order)
        return pattern

    def reset_parameters(self) -> None:
        """As `torch.nn.Linear` does, with the mean number of entries in a row as the fan-in. The pattern stays."""
        if self._postponed is not None and not self.values.is_meta:
            self._adopt(self._postponed)
            self._postponed = None
        bound = 1 / math.sqrt(max(self.values.numel() / max(self.out_features, 1), 1))
        for parameter in (self.values, self.bias):
            if parameter is not None:
                torch.nn.init.uniform_(parameter, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        if not isinstance(input, Tensor) or input.layout != torch.strided:
            raise TypeError("Linear: input must be a dense tensor")
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise RuntimeError(f"Linear: input must end in {self.in_features} features, but is {tuple(input.shape)}")
        return linear(input, (self.pattern, self.values), self.bias)

    def extra_repr(self) -> str:
        features = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{features}, bias={self.bias is not None}, nnz={self.values.numel()}"

    def _adopt(self, pattern: Pattern, names: tuple[str, ...] = _INDICES + _DERIVED) -> None:
        flipped, order = pattern.transpose()
        indices = pattern.crow_indices, pattern.col_indices, flipped.crow_indices, flipped.col_indices, order
        dtype = torch.int32 if max(pattern.nnz, *pattern.shape) < 2**31 else torch.int64
        for name, tensor in zip(_INDICES + _DERIVED, indices, strict=True):
            if name in names:
                # A checkpoint could not bring what it does not hold off the meta device.
                is_kept = name in _INDICES or not self.values.is_meta
                with torch.inference_mode(False):
                    buffer = tensor.to(self.values.device, dtype, copy=True) if is_kept else None
                self.register_buffer(name, buffer, persistent=name in _INDICES)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        saved, errors = state.get(prefix + "col_indices"), rest[-1]
        if isinstance(saved, Tensor) and saved.numel() != self.values.numel():
            errors.append(
                f"{prefix}col_indices has {saved.numel()} entries, and the layer has {self.values.numel()}. Build it "
                "with pattern=Pattern(crow_indices, col_indices, (out_features, in_features)) from the saved indices"
            )
        else:
            super()._load_from_state_dict(state, prefix, *rest)


def _after_load(layer: Linear, _: Any) -> None:
    """Check the loaded indices, and transpose them."""
    if not layer.col_indices.is_meta:
        layer._adopt(Pattern(layer.crow_indices, layer.col_indices, layer.pattern.shape), _DERIVED)
        layer._postponed = None


def _entry_count(shape: tuple[int, ...], density: float) -> int:
    if not 0 <= density <= 1:
        raise ValueError(f"Linear: density must be between 0 and 1, not {density}")
    return round(density * math.prod(shape))


def _random_pattern(shape: tuple[int, int], count: int) -> Pattern:
    """Every set of `count` positions is as likely. The memory needed is in proportion to `count`."""
    total = math.prod(shape)
    if 4 * count >= total:
        keys = torch.randperm(total, device="cpu")[:count].sort().values
    else:
        keys = torch.empty(0, dtype=torch.int64, device="cpu")
        while len(keys) < count:
            keys = torch.cat((keys, torch.randint(total, (count - len(keys),), device="cpu"))).unique()
    return trusted_pattern(*from_positions(keys, shape, torch.int64))
