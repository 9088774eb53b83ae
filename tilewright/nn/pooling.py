"""Pooling and resizing modules."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.nn.deferring import as_twin, is_foreign
from tilewright.ops import pooling
from tilewright.ops.interpolate import interpolate


def _max_settings(layer: Any) -> tuple[Any, ...]:
    return layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode, layer.return_indices


def _avg_settings(layer: Any) -> tuple[Any, Any, Any, bool, bool]:
    return layer.kernel_size, layer.stride, layer.padding, layer.ceil_mode, layer.count_include_pad


class MaxPool1d(torch.nn.MaxPool1d):
    def forward(self, input: Tensor) -> Any:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.MaxPool1d, input)
        return pooling.max_pool1d(input, *_max_settings(self))


class MaxPool2d(torch.nn.MaxPool2d):
    def forward(self, input: Tensor) -> Any:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.MaxPool2d, input)
        return pooling.max_pool2d(input, *_max_settings(self))


class MaxPool3d(torch.nn.MaxPool3d):
    def forward(self, input: Tensor) -> Any:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.MaxPool3d, input)
        return pooling.max_pool3d(input, *_max_settings(self))


class AvgPool1d(torch.nn.AvgPool1d):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.AvgPool1d, input)
        return pooling.avg_pool1d(input, *_avg_settings(self))


class AvgPool2d(torch.nn.AvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.AvgPool2d, input)
        return pooling.avg_pool2d(input, *_avg_settings(self), self.divisor_override)


class AvgPool3d(torch.nn.AvgPool3d):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.AvgPool3d, input)
        return pooling.avg_pool3d(input, *_avg_settings(self), self.divisor_override)


class AdaptiveAvgPool2d(torch.nn.AdaptiveAvgPool2d):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.AdaptiveAvgPool2d, input)
        return pooling.adaptive_avg_pool2d(input, self.output_size)  # type: ignore[arg-type]


class Upsample(torch.nn.Upsample):
    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.Upsample, input)
        return interpolate(
            input, self.size, self.scale_factor, self.mode, self.align_corners, self.recompute_scale_factor
        )
