"""Layer, RMS and group normalisation."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.ops.group_norm import group_norm
from tilewright.ops.norm import layer_norm, rms_norm


class LayerNorm(torch.nn.LayerNorm):
    """Like `torch.nn.LayerNorm`. Given a `residual`, it returns the norm of `input + residual`, and that sum."""

    def forward(self, input: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps, residual=residual)


class RMSNorm(torch.nn.RMSNorm):
    """Like `torch.nn.RMSNorm`. Given a `residual`, it returns the norm of `x + residual`, and that sum."""

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps, residual=residual)


class GroupNorm(torch.nn.GroupNorm):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)
