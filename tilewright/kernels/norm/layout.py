"""The memory format that torch would give a result, for volumes as well as images."""

from __future__ import annotations

import torch

from tilewright.kernels.layout import memory_format, prefers_channels_last


def suggested_format(x: torch.Tensor) -> torch.memory_format:
    if x.dim() != 5:
        return memory_format(prefers_channels_last(x))
    least = x.stride(1)
    if least == 0 or x.numel() == 0:
        return torch.contiguous_format
    for axis in (1, 4, 3, 2, 0):
        if x.stride(axis) < least or (axis == 0 and least == x.stride(1)):
            return torch.contiguous_format
        least = x.stride(axis) * x.shape[axis]
    return torch.channels_last_3d
