"""Where pooling windows lie, and the layout of what is pooled."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from tilewright.kernels.shared.layout import empty_in_format
from tilewright.kernels.shared.sizes import cdiv


class Axis(NamedTuple):
    """The windows along the height or the width.

    `taps` is the most elements that a window reads, and `overlap` the most windows that span one element.
    """

    size: int
    pooled: int
    taps: int
    stride: int
    padding: int
    dilation: int
    overlap: int


class Windows(NamedTuple):
    """Adaptive windows divide an axis as evenly as they can, and have no stride or padding."""

    height: Axis
    width: Axis
    adaptive: bool = False


def pooled_size(size: int, kernel: int, stride: int, padding: int, dilation: int, ceil_mode: bool) -> int:
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    if not ceil_mode:
        return room // stride + 1
    # No window starts in the padding at the far end.
    count = (room + stride - 1) // stride + 1
    return count - 1 if (count - 1) * stride >= size + padding else count


def sliding_windows(
    sizes: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> Windows:
    height, width = (
        Axis(size, pooled_size(size, k, s, p, d, ceil_mode), k, s, p, d, d * (k - 1) // s + 1)
        for size, k, s, p, d in zip(sizes, kernel, stride, padding, dilation, strict=True)
    )
    return Windows(height, width)


def adaptive_windows(sizes: Sequence[int], pooled: Sequence[int]) -> Windows:
    if not any(size % count for size, count in zip(sizes, pooled, strict=True)):
        kernel = sizes[0] // pooled[0], sizes[1] // pooled[1]
        return sliding_windows(sizes, kernel, kernel, (0, 0), (1, 1), False)
    height, width = (
        Axis(size, count, _most_spanned(size, count), 0, 0, 1, _most_spanned(count, size))
        for size, count in zip(sizes, pooled, strict=True)
    )
    return Windows(height, width, adaptive=True)


def _most_spanned(cells: int, parts: int) -> int:
    """The most cells that one of several equal parts touches. A part starts a multiple of gcd / parts into a cell."""
    return cdiv(parts - math.gcd(cells, parts) + cells, parts)


def empty_images(
    like: torch.Tensor, sizes: Sequence[int], channels_last: bool, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """With the batch and channels of `like`, and this height and width."""
    return empty_in_format(like, (*like.shape[:-2], *sizes), channels_last, dtype)
