"""Pooling over windows. Backward, each input element gathers from those that cover it, so nothing needs an atomic.

A tile's last axis is the one that is contiguous in the result. It is (pixels, channels) for channels-last images, and
otherwise (image rows, positions in a row). Coordinates are tiles that broadcast to that shape.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.dense.pooling.geometry import (
    Windows,
    averaged,
    covering_columns,
    covering_windows,
    window_bounds,
)
from tilewright.kernels.shared import math
from tilewright.kernels.tiling.choice import TileChoice, tunable
from tilewright.kernels.tiling.sizes import cdiv, index_type, power_of_two
from tilewright.kernels.tiling.space import plane, powers
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

_LARGEST_32_BIT_COORDINATE = 2**30


class Nchw(NamedTuple):
    """The sizes or the strides of a batch of images."""

    n: int
    c: int
    h: int
    w: int


@triton.jit
def _coordinates(
    shape, CHANNELS_LAST: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, INDEX: tl.constexpr
):
    """This program's n, c, h and w within `shape`, and which of them exist."""
    length = shape.c if CHANNELS_LAST else shape.w
    program = tl.program_id(0).to(INDEX)
    blocks = math.cdiv(length, BLOCK_COLUMNS)
    rows = program // blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = (program % blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    if CHANNELS_LAST:
        lines = rows // shape.w
        n = lines // shape.h
        c, h, w = columns, (lines - n * shape.h)[:, None], (rows - lines * shape.w)[:, None]
    else:
        planes = rows // shape.h
        n = planes // shape.c
        c, h, w = (planes - n * shape.c)[:, None], (rows - planes * shape.h)[:, None], columns
    return n[:, None], c, h, w, (n < shape.n)[:, None] & (columns < length)


@triton.jit
def _offsets(strides, n, c, h, w):
    return n * strides.n + c * strides.c + h * strides.h + w * strides.w


@triton.jit
def _within(position, stop):
    """Unlike `math.is_within`, these comparisons show a compiler where a row of a tile starts and stops."""
    return (position >= 0) & (position < stop)


@triton.jit
def _first_tap_inside(start, axis):
    return start + math.cdiv(tl.maximum(-start, 0), axis.dilation) * axis.dilation


@triton.jit
def max_pool_kernel(
    x_ptr, y_ptr, indices_ptr, shape, x_strides, y_strides, height, width,
    CHANNELS_LAST: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """As in PyTorch, the index is that of the last NaN, or else of the first maximum."""
    n, c, oh, ow, mask = _coordinates(shape, CHANNELS_LAST, BLOCK_ROWS, BLOCK_COLUMNS, INDEX)
    top, left = oh * height.stride - height.padding, ow * width.stride - width.padding
    best = math.widen(tl.full([BLOCK_ROWS, BLOCK_COLUMNS], float("-inf"), x_ptr.dtype.element_ty))
    first = _first_tap_inside(top, height) * width.size + _first_tap_inside(left, width)
    index = tl.broadcast_to(first, best.shape)
    for i in range(height.taps):
        for j in range(width.taps):
            h, w = top + i * height.dilation, left + j * width.dilation
            inside = mask & _within(h, height.size) & _within(w, width.size)
            x = math.widen(tl.load(x_ptr + _offsets(x_strides, n, c, h, w), inside, float("-inf")))
            if indices_ptr is not None:
                index = tl.where((x > best) | (x != x), h * width.size + w, index)
            best = math.maximum(best, x)
    offs = _offsets(y_strides, n, c, oh, ow)
    tl.store(y_ptr + offs, best, mask)
    if indices_ptr is not None:
        tl.store(indices_ptr + offs, index, mask)


@triton.jit
def avg_pool_kernel(
    x_ptr, y_ptr, divisor, shape, x_strides, y_strides, height, width,
    ADAPTIVE: tl.constexpr, COUNT_PADDING: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    n, c, oh, ow, mask = _coordinates(shape, CHANNELS_LAST, BLOCK_ROWS, BLOCK_COLUMNS, INDEX)
    top, bottom = window_bounds(oh, height, ADAPTIVE)
    left, right = window_bounds(ow, width, ADAPTIVE)
    if not ADAPTIVE:
        bottom, right = height.size, width.size
    total = math.widen(tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], x_ptr.dtype.element_ty))
    for i in range(height.taps):
        for j in range(width.taps):
            h, w = top + i, left + j
            inside = mask & _within(h, bottom) & _within(w, right)
            total += math.widen(tl.load(x_ptr + _offsets(x_strides, n, c, h, w), inside, 0))
    mean = averaged(total, oh, ow, height, width, divisor, ADAPTIVE, COUNT_PADDING)
    tl.store(y_ptr + _offsets(y_strides, n, c, oh, ow), mean, mask)


@triton.jit
def pool_backward_kernel(
    grad_ptr, dx_ptr, indices_ptr, indices_strides, divisor, shape, grad_strides, dx_strides, height, width,
    ADAPTIVE: tl.constexpr, COUNT_PADDING: tl.constexpr, PHASED: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Of maxima if it is given their indices, and otherwise of averages."""
    n, c, h, step, mask = _coordinates(shape, CHANNELS_LAST, BLOCK_ROWS, BLOCK_COLUMNS, INDEX)
    last_h, count_h = covering_windows(h, height, ADAPTIVE)
    for phase in range(width.stride if PHASED else 1):
        w, last_w, count_w, most_w = covering_columns(step, phase, width, ADAPTIVE, PHASED)
        total = math.widen(tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], grad_ptr.dtype.element_ty))
        for i in range(height.overlap):
            for j in range(most_w):
                oh, ow = last_h - i, last_w - j
                covers = mask & (i < count_h) & (j < count_w) & _within(oh, height.pooled) & _within(ow, width.pooled)
                grad = math.widen(tl.load(grad_ptr + _offsets(grad_strides, n, c, oh, ow), covers, 0))
                if indices_ptr is None:
                    total += averaged(grad, oh, ow, height, width, divisor, ADAPTIVE, COUNT_PADDING)
                else:
                    index = tl.load(indices_ptr + _offsets(indices_strides, n, c, oh, ow), covers, 0).to(INDEX)
                    # A dilated window can miss a narrow image altogether. Its index then names some other element.
                    is_tap = (w + width.padding - ow * width.stride) % width.dilation == 0
                    total += tl.where((index == h * width.size + w) & is_tap, grad, 0)
        tl.store(dx_ptr + _offsets(dx_strides, n, c, h, w), total, mask & (w < width.size))


class PoolTile(NamedTuple):
    """Columns are channels or positions in an image row. If `phased`, they are one stride apart."""

    rows: int
    columns: int
    warps: int
    phased: bool


@tunable(plane({"rows": powers(1, 512), "columns": powers(8, 512)}, warps="warps", exact=["stride"]))
def pool_tile(target: Target, length: int, stride: int, is_double: bool) -> PoolTile:
    """`stride` columns share a window's gradient, or it is 0 if phases cannot be used."""
    if target.is_cpu:
        columns = power_of_two(cdiv(length, max(stride, 1)), 8, 128)
        return PoolTile(1024 // columns, columns, 1, stride > 0)
    # Each thread has at least 128 bits. A GPU would rather gather than store with a stride.
    columns = power_of_two(length, 8, 128)
    return PoolTile(4 * target.warp_size * (4 if is_double else 8) // columns, columns, 4, False)


@TileChoice
def pixel_tile(target: Target, channels: int, is_double: bool) -> PoolTile:
    """For the maxima of channels-last images. A CPU keeps one pixel's maxima and indices in registers."""
    if target.is_cpu and channels > 2 * target.lanes:
        return PoolTile(1, 4 * target.lanes, 1, False)
    return pool_tile(target, channels, 0, is_double)


def max_pool(plan: Plan, x: Spec, y: Spec, indices: Spec | None, windows: Windows, channels_last: bool) -> None:
    """Images are (N, C, H, W) or (C, H, W). `indices` has the strides of `y`."""
    _launch(
        plan, max_pool_kernel, x, y, windows, channels_last,
        x_ptr=x, y_ptr=y, indices_ptr=indices, x_strides=_strides(x), y_strides=_strides(y),
    )  # fmt: skip


def avg_pool(
    plan: Plan, x: Spec, y: Spec, windows: Windows, channels_last: bool,
    count_padding: bool = True, divisor: int | None = None,
) -> None:  # fmt: skip
    _launch(
        plan, avg_pool_kernel, x, y, windows, channels_last,
        x_ptr=x, y_ptr=y, divisor=divisor, x_strides=_strides(x), y_strides=_strides(y),
        ADAPTIVE=windows.adaptive, COUNT_PADDING=count_padding,
    )  # fmt: skip


def pool_backward(
    plan: Plan, grad: Spec, dx: Spec, windows: Windows, channels_last: bool,
    count_padding: bool = True, divisor: int | None = None, indices: Spec | None = None,
) -> None:  # fmt: skip
    _launch(
        plan, pool_backward_kernel, grad, dx, windows, channels_last,
        grad_ptr=grad, dx_ptr=dx, grad_strides=_strides(grad), dx_strides=_strides(dx),
        indices_ptr=indices, indices_strides=None if indices is None else _strides(indices),
        divisor=divisor, ADAPTIVE=windows.adaptive, COUNT_PADDING=count_padding,
    )  # fmt: skip


def _launch(
    plan: Plan, kernel: Any, source: Spec, result: Spec, windows: Windows, channels_last: bool, **arguments: Any
) -> None:
    """Cover `result` with tiles."""
    if not result.numel():
        return
    (n, c, h, w), is_backward = (1, *result.shape)[-4:], kernel is pool_backward_kernel
    stride = windows.width.stride if is_backward and not channels_last else 0
    if channels_last and arguments.get("indices_ptr") is not None and not is_backward:
        tile = pixel_tile(plan.target, c, source.dtype == torch.float64)
    else:
        tile = pool_tile(plan.target, c if channels_last else w, stride, source.dtype == torch.float64)
    if is_backward:
        arguments["PHASED"] = phased = tile.phased and stride > 0
        w = cdiv(w, stride) if phased else w
    rows, columns = (n * h * w, c) if channels_last else (n * c * h, w)
    plan.launch(
        kernel, (cdiv(rows, tile.rows) * cdiv(columns, tile.columns),),
        **arguments, shape=Nchw(n, c, h, w), height=windows.height, width=windows.width, CHANNELS_LAST=channels_last,
        INDEX=tl.int64 if _has_large_coordinates(windows) else index_type(source, result),
        BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns, num_warps=tile.warps,
    )  # fmt: skip


def _strides(images: Spec) -> Nchw:
    return Nchw(*(0, *images.strides)[-4:])


def _has_large_coordinates(windows: Windows) -> bool:
    """Adaptive bounds multiply a position by a size. Others stay within a stride of the padded image."""
    axes = windows.height, windows.width
    if windows.adaptive:
        return max(axis.size * axis.pooled for axis in axes) > _LARGEST_32_BIT_COORDINATE
    height, width = (axis.size + axis.taps * axis.dilation + axis.stride for axis in axes)
    return height * width > _LARGEST_32_BIT_COORDINATE
