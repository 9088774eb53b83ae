"""Layer, RMS, group and instance normalisation."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.nn.deferring import as_twin, is_foreign
from tilewright.ops.group_norm import group_norm
from tilewright.ops.instance_norm import instance_norm
from tilewright.ops.norm import layer_norm, rms_norm


class LayerNorm(torch.nn.LayerNorm):
    """Like `torch.nn.LayerNorm`. Given a `residual`, it returns the norm of `input + residual`, and that sum."""

    def forward(self, input: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if residual is None and is_foreign(self, input):
            return as_twin(self, torch.nn.LayerNorm, input)
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps, residual=residual)


class RMSNorm(torch.nn.RMSNorm):
    """Like `torch.nn.RMSNorm`. Given a `residual`, it returns the norm of `x + residual`, and that sum."""

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if residual is None and is_foreign(self, x):
            return as_twin(self, torch.nn.RMSNorm, x)
        return rms_norm(x, self.normalized_shape, self.weight, self.eps, residual=residual)


class GroupNorm(torch.nn.GroupNorm):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.GroupNorm, input)
        return group_norm(input, self.num_groups, self.weight, self.bias, self.eps)


class _InstanceNorm(torch.nn.Module):
    _axes: int
    _twin: type[torch.nn.Module]

    def forward(self: Any, input: torch.Tensor) -> torch.Tensor:
        if is_foreign(self, input):
            return as_twin(self, self._twin, input)
        self._check_input_dim(input)
        is_batched = input.dim() == self._axes + 2
        x = input if is_batched else input.unsqueeze(0)
        if self.affine and x.shape[1] != self.num_features:
            raise ValueError(f"expected an input of num_features={self.num_features} channels, but got {x.shape[1]}")
        terms = self.running_mean, self.running_var, self.weight, self.bias
        y = instance_norm(x, *terms, self.training or not self.track_running_stats, self.momentum or 0.0, self.eps)
        return y if is_batched else y.squeeze(0)


class InstanceNorm1d(_InstanceNorm, torch.nn.InstanceNorm1d):
    _axes, _twin = 1, torch.nn.InstanceNorm1d


class InstanceNorm2d(_InstanceNorm, torch.nn.InstanceNorm2d):
    _axes, _twin = 2, torch.nn.InstanceNorm2d


class InstanceNorm3d(_InstanceNorm, torch.nn.InstanceNorm3d):
    _axes, _twin = 3, torch.nn.InstanceNorm3d
