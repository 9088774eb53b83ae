"""A linear layer with its loss."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import torch

from tilewright.nn.deferring import as_twin, is_foreign
from tilewright.ops.linear_cross_entropy import linear_cross_entropy
from tilewright.ops.linear_cross_entropy_options import Options

if TYPE_CHECKING:
    _Twin = torch.nn.Module
else:
    _Twin = getattr(torch.nn, "LinearCrossEntropyLoss", torch.nn.Module)


class LinearCrossEntropyLoss(_Twin):
    """Like `torch.nn.LinearCrossEntropyLoss`, and a subclass of it from torch 2.13 on."""

    weight: torch.Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: torch.Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: Options | None = None,
    ) -> None:
        if weight is not None and weight.shape != (num_classes,):
            raise RuntimeError(f"weight needs a value for each of {num_classes} classes, not {list(weight.shape)}")
        if not 0 <= label_smoothing <= 1:
            raise RuntimeError(f"label_smoothing must be between 0.0 and 1.0, but got {label_smoothing}")
        # The twin's constructor is passed over, so that every release of torch gets the same module.
        torch.nn.Module.__init__(self)
        self.register_buffer("weight", weight)
        self.reduction = reduction
        self.num_classes, self.out_features = num_classes, out_features
        self.ignore_index, self.label_smoothing, self.options = ignore_index, label_smoothing, options
        self.linear = torch.nn.Linear(in_features, num_classes * math.prod(out_features), bias, device, dtype)

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if _Twin is not torch.nn.Module and is_foreign(self.linear, input):
            return as_twin(self, _Twin, input, target)
        return linear_cross_entropy(
            input,
            self._by_class(self.linear.weight),
            target,
            linear_bias=None if self.linear.bias is None else self._by_class(self.linear.bias),
            weight=self.weight,
            reduction=self.reduction,
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
            options=self.options,
        )

    def _by_class(self, parameter: torch.Tensor) -> torch.Tensor:
        return parameter.unflatten(0, (self.num_classes, *self.out_features)) if self.out_features else parameter
