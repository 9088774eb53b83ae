"""The memory format in which batch normalisation works, which is also that of torch's result."""

from __future__ import annotations

import torch

from tilewright.kernels.layout import prefers_channels_last
from tilewright.kernels.repack.launcher import in_format


def dense_format(x: torch.Tensor) -> torch.memory_format:
    if x.is_contiguous():
        return torch.contiguous_format
    if x.dim() == 4 and (x.is_contiguous(memory_format=torch.channels_last) or prefers_channels_last(x)):
        return torch.channels_last
    if x.dim() == 5 and (x.is_contiguous(memory_format=torch.channels_last_3d) or _prefers_channels_last_3d(x)):
        return torch.channels_last_3d
    return torch.contiguous_format


def _prefers_channels_last_3d(x: torch.Tensor) -> bool:
    """The depth lies between the height and the batch, and the other axes are those of a channels-last image."""
    batch, _, depth, height, _ = x.stride()
    return bool(height * x.shape[3] <= depth and depth * x.shape[2] <= batch) and prefers_channels_last(x[:, :, 0])


def dense(x: torch.Tensor, memory_format: torch.memory_format) -> torch.Tensor:
    """`x` itself if it is dense in that format, else a copy that is."""
    if x.dim() == 4:
        return in_format(x, memory_format == torch.channels_last)
    return x.contiguous(memory_format=memory_format)
