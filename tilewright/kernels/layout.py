"""The memory format that torch would give a result."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.runtime.pages import in_huge_pages


def memory_format(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


def empty_in_format(
    like: torch.Tensor, size: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> torch.Tensor:
    layout = memory_format(channels_last)
    return in_huge_pages(torch.empty(size, dtype=dtype or like.dtype, device=like.device, memory_format=layout))


def prefers_channels_last(x: torch.Tensor) -> bool:
    """Whether the strides of a 4D tensor rise from channels through width and height to batch, gaps allowed.

    Where a tensor fits both formats, torch's answer depends on the strides of its axes of one element. So does this.
    """
    if x.dim() != 4:
        return False
    sizes, strides = x.shape, x.stride()
    least = strides[1]
    if least == 0 or x.numel() == 0:
        return False
    for axis in (1, 3, 2):
        if strides[axis] < least:
            return False
        least = strides[axis] * sizes[axis]
    return bool(least != strides[1] and strides[0] >= least)
