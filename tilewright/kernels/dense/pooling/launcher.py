"""Launch pooling. Images are (N, C, H, W) or (C, H, W), and results keep the input's memory format."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from tilewright.kernels.dense.pooling import kernels
from tilewright.kernels.dense.pooling.geometry import Windows, empty_images
from tilewright.kernels.dense.pooling.tiles import plane_tile, pool_tile
from tilewright.kernels.shared.layout import prefers_channels_last
from tilewright.kernels.shared.rows import Rows, rows_of
from tilewright.kernels.shared.sizes import cdiv, index_type
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.launch import launch

_LARGEST_32_BIT_COORDINATE = 2**30


def max_pool(
    x: torch.Tensor, windows: Windows, index_dtype: torch.dtype | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    pooled, channels_last = (windows.height.pooled, windows.width.pooled), prefers_channels_last(x)
    y = empty_images(x, pooled, channels_last)
    indices = None if index_dtype is None else torch.empty_like(y, dtype=index_dtype)
    _launch_windows(kernels.max_pool_forward, x, y, (indices,), windows, channels_last)
    return y, indices


def max_pool_backward(grad: torch.Tensor, indices: torch.Tensor, windows: Windows, channels_last: bool) -> torch.Tensor:
    dx = empty_images(grad, (windows.height.size, windows.width.size), channels_last)
    extras = indices, _batched_strides(indices)
    _launch_windows(kernels.max_pool_backward, grad, dx, extras, windows, channels_last, backward=True)
    return dx


def avg_pool(x: torch.Tensor, windows: Windows, count_padding: bool, divisor: int | None) -> torch.Tensor:
    channels_last = prefers_channels_last(x)
    y = empty_images(x, (windows.height.pooled, windows.width.pooled), channels_last)
    flags = {"ADAPTIVE": windows.adaptive, "COUNT_PADDING": count_padding}
    _launch_windows(kernels.avg_pool_forward, x, y, (divisor,), windows, channels_last, **flags)
    return y


def avg_pool_backward(
    grad: torch.Tensor, windows: Windows, count_padding: bool, divisor: int | None, channels_last: bool
) -> torch.Tensor:
    dx = empty_images(grad, (windows.height.size, windows.width.size), channels_last)
    flags = {"ADAPTIVE": windows.adaptive, "COUNT_PADDING": count_padding}
    _launch_windows(kernels.avg_pool_backward, grad, dx, (divisor,), windows, channels_last, backward=True, **flags)
    return dx


def _launch_windows(
    kernel: Any,
    source: torch.Tensor,
    result: torch.Tensor,
    extras: tuple[Any, ...],
    windows: Windows,
    channels_last: bool,
    backward: bool = False,
    **flags: bool,
) -> None:
    """Cover `result` with tiles."""
    if not result.numel():
        return
    batch, channels, height, width = (1, *result.shape)[-4:]
    stride = windows.width.stride if backward and not channels_last else 0
    tile = pool_tile(target_of(source), channels if channels_last else width, stride, source.dtype == torch.float64)
    if backward:
        flags["PHASED"] = phased = tile.phased and stride > 0
        width = cdiv(width, stride) if phased else width
    rows, length = (batch * height * width, channels) if channels_last else (batch * channels * height, width)
    launch(
        kernel,
        (cdiv(rows, tile.rows) * cdiv(length, tile.columns),),
        source,
        result,
        *extras,
        (batch, channels, height, width),
        _batched_strides(source),
        _batched_strides(result),
        windows.height,
        windows.width,
        **flags,
        CHANNELS_LAST=channels_last,
        BLOCK_ROWS=tile.rows,
        BLOCK_COLUMNS=tile.columns,
        INDEX=tl.int64 if _has_large_coordinates(windows) else index_type(source, result),
        num_warps=tile.warps,
    )


def _batched_strides(images: torch.Tensor) -> tuple[int, ...]:
    return (0, *images.stride())[-4:]


def _has_large_coordinates(windows: Windows) -> bool:
    """Adaptive bounds multiply a position by a size. Others stay within a stride of the padded image."""
    if windows.adaptive:
        return max(axis.size * axis.pooled for axis in windows[:2]) > _LARGEST_32_BIT_COORDINATE
    height, width = (axis.size + axis.taps * axis.dilation + axis.stride for axis in windows[:2])
    return height * width > _LARGEST_32_BIT_COORDINATE


def plane_mean(x: torch.Tensor) -> torch.Tensor:
    """The mean over the last two dimensions, of a tensor of any rank."""
    y = empty_images(x, (1, 1), prefers_channels_last(x))
    (height, width), (line_stride, step) = x.shape[-2:], x.stride()[-2:]
    if width == 1:
        lines, length, step = 1, height, line_stride
    elif height == 1 or line_stride == width * step:
        lines, length = 1, height * width
    else:
        lines, length = height, width
    rows = rows_of((*x.shape[:-2], length), -1, (*x.stride()[:-2], step), (*y.stride()[:-2], 0))
    _launch_planes(kernels.plane_mean, x, y, rows, lines, line_stride if lines != 1 else 0)
    return y


def plane_mean_backward(grad: torch.Tensor, sizes: Sequence[int], channels_last: bool) -> torch.Tensor:
    dx = empty_images(grad, sizes, channels_last)
    shape = *dx.shape[:-2], sizes[0] * sizes[1]
    rows = rows_of(shape, -1, (*grad.stride()[:-2], 0), (*dx.stride()[:-2], dx.stride(-1)))
    _launch_planes(kernels.plane_mean_backward, grad, dx, rows)
    return dx


def _launch_planes(kernel: Any, source: torch.Tensor, result: torch.Tensor, rows: Rows, *extras: int) -> None:
    tile = plane_tile(target_of(source), *rows.sizes[:2], rows.interleaved, source.dtype == torch.float64)
    launch(
        kernel,
        (rows.programs(tile.rows),),
        source,
        result,
        rows.sizes,
        *rows.strides,
        *extras,
        BLOCK_ROWS=tile.rows,
        BLOCK_COLUMNS=tile.columns,
        INDEX=index_type(source, result),
        num_warps=tile.warps,
    )
