"""The memory format that torch would give a result."""

import torch

from tilewright.runtime.spec import Spec


def memory_format(channels_last: bool, dims: int = 4) -> torch.memory_format:
    if not channels_last:
        return torch.contiguous_format
    return torch.channels_last_3d if dims == 5 else torch.channels_last


def prefers_channels_last(x: torch.Tensor | Spec) -> bool:
    """Whether the strides of images or volumes rise from channels through the last axes to batch, gaps allowed.

    Where a tensor fits both formats, torch's answer depends on the strides of its axes of one element. So does this.
    """
    if (dims := x.dim()) not in (4, 5):
        return False
    sizes, strides = x.shape, x.stride()
    least = strides[1]
    if least == 0 or x.numel() == 0:
        return False
    for axis in (1, 3, 2) if dims == 4 else (1, 4, 3, 2):
        if strides[axis] < least:
            return False
        least = strides[axis] * sizes[axis]
    return bool(least != strides[1] and strides[0] >= least)


def packs_channels_last(x: torch.Tensor | Spec) -> bool:
    """Batch norm's rule: a dense tensor keeps its format, and one that fits both counts as contiguous."""
    if x.is_contiguous() or x.dim() not in (4, 5):
        return False
    return x.is_contiguous(memory_format=memory_format(True, x.dim())) or prefers_channels_last(x)
