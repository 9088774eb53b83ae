"""Pooling over windows. Backward, each input element gathers from those that cover it, so nothing needs an atomic."""

from math import prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.dense.pixels import Ncdhw, coordinates, offsets, within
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


@triton.jit
def _first_tap_inside(start, axis):
    return start + math.cdiv(tl.maximum(-start, 0), axis.dilation) * axis.dilation


@triton.jit
def _slice_of_tap(od, tap, depth, mask):
    """The slice that a tap reads, and the mask of the windows for which it exists."""
    d = 0
    if depth is not None:
        d = od * depth.stride - depth.padding + tap * depth.dilation
        mask &= within(d, depth.size)
    return d, mask


@triton.jit
def max_pool_kernel(
    x_ptr, y_ptr, indices_ptr, shape, x_strides, y_strides, depth, height, width, CHOSEN: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """As in PyTorch, the index is that of the last NaN, or else of the first maximum.

    If the indices are CHOSEN already, it gives the elements that they name.
    """
    n, c, od, oh, ow, mask = coordinates(shape, CHANNELS_LAST, BLOCK_ROWS, BLOCK_COLUMNS, INDEX)
    top, left = oh * height.stride - height.padding, ow * width.stride - width.padding
    best = math.widen(tl.full([BLOCK_ROWS, BLOCK_COLUMNS], 0 if CHOSEN else float("-inf"), x_ptr.dtype.element_ty))
    if CHOSEN:
        index = tl.load(indices_ptr + offsets(y_strides, n, c, od, oh, ow), mask, 0).to(INDEX)
    else:
        line = _first_tap_inside(top, height)
        if depth is not None:
            line += _first_tap_inside(od * depth.stride - depth.padding, depth) * height.size
        index = tl.broadcast_to(line * width.size + _first_tap_inside(left, width), best.shape)
    for k in range(1 if depth is None else depth.taps):
        d, in_slice = _slice_of_tap(od, k, depth, mask)
        for i in range(height.taps):
            for j in range(width.taps):
                h, w = top + i * height.dilation, left + j * width.dilation
                inside = in_slice & within(h, height.size) & within(w, width.size)
                x = math.widen(tl.load(x_ptr + offsets(x_strides, n, c, d, h, w), inside, float("-inf")))
                place = (d * height.size + h) * width.size + w
                if CHOSEN:
                    best = tl.where(inside & (index == place), x, best)
                else:
                    if indices_ptr is not None:
                        index = tl.where((x > best) | (x != x), place, index)
                    best = math.maximum(best, x)
    offs = offsets(y_strides, n, c, od, oh, ow)
    tl.store(y_ptr + offs, best, mask)
    if indices_ptr is not None and not CHOSEN:
        tl.store(indices_ptr + offs, index, mask)


@triton.jit
def avg_pool_kernel(
    x_ptr, y_ptr, divisor, shape, x_strides, y_strides, depth, height, width,
    ADAPTIVE: tl.constexpr, COUNT_PADDING: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    n, c, od, oh, ow, mask = coordinates(shape, CHANNELS_LAST, BLOCK_ROWS, BLOCK_COLUMNS, INDEX)
    top, bottom = window_bounds(oh, height, ADAPTIVE)
    left, right = window_bounds(ow, width, ADAPTIVE)
    if not ADAPTIVE:
        bottom, right = height.size, width.size
    total = math.widen(tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], x_ptr.dtype.element_ty))
    for k in range(1 if depth is None else depth.taps):
        d, in_slice = _slice_of_tap(od, k, depth, mask)
        for i in range(height.taps):
            for j in range(width.taps):
                h, w = top + i, left + j
                inside = in_slice & within(h, bottom) & within(w, right)
                total += math.widen(tl.load(x_ptr + offsets(x_strides, n, c, d, h, w), inside, 0))
    mean = averaged(total, od, oh, ow, depth, height, width, divisor, ADAPTIVE, COUNT_PADDING)
    tl.store(y_ptr + offsets(y_strides, n, c, od, oh, ow), mean, mask)


@triton.jit
def _is_tap(position, window, axis):
    return (position + axis.padding - window * axis.stride) % axis.dilation == 0


@triton.jit
def pool_backward_kernel(
    grad_ptr, dx_ptr, indices_ptr, indices_strides, divisor, shape, grad_strides, dx_strides, depth, height, width,
    ADAPTIVE: tl.constexpr, COUNT_PADDING: tl.constexpr, PHASED: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Of maxima if it is given their indices, and otherwise of averages."""
    n, c, d, h, step, mask = coordinates(shape, CHANNELS_LAST, BLOCK_ROWS, BLOCK_COLUMNS, INDEX)
    last_h, count_h = covering_windows(h, height, ADAPTIVE)
    if depth is not None:
        last_d, count_d = covering_windows(d, depth, ADAPTIVE)
    for phase in range(width.stride if PHASED else 1):
        w, last_w, count_w, most_w = covering_columns(step, phase, width, ADAPTIVE, PHASED)
        total = math.widen(tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], grad_ptr.dtype.element_ty))
        for k in range(1 if depth is None else depth.overlap):
            od, in_slice = 0, mask
            if depth is not None:
                od = last_d - k
                in_slice &= (k < count_d) & within(od, depth.pooled)
            for i in range(height.overlap):
                for j in range(most_w):
                    oh, ow = last_h - i, last_w - j
                    covers = in_slice & (i < count_h) & (j < count_w) & within(oh, height.pooled)
                    covers &= within(ow, width.pooled)
                    grad = math.widen(tl.load(grad_ptr + offsets(grad_strides, n, c, od, oh, ow), covers, 0))
                    if indices_ptr is None:
                        total += averaged(grad, od, oh, ow, depth, height, width, divisor, ADAPTIVE, COUNT_PADDING)
                    else:
                        index = tl.load(indices_ptr + offsets(indices_strides, n, c, od, oh, ow), covers, 0).to(INDEX)
                        # A dilated window can miss a narrow image altogether. Its index then names some other element.
                        is_chosen = (index == (d * height.size + h) * width.size + w) & _is_tap(w, ow, width)
                        if depth is not None:
                            is_chosen &= _is_tap(h, oh, height)
                        total += tl.where(is_chosen, grad, 0)
        tl.store(dx_ptr + offsets(dx_strides, n, c, d, h, w), total, mask & (w < width.size))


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


def max_pool(
    plan: Plan, x: Spec, y: Spec, indices: Spec | None, windows: Windows, channels_last: bool, chosen: bool = False
) -> None:
    """A batch of one may lack its axis. `indices` has the strides of `y`."""
    _launch(
        plan, max_pool_kernel, x, y, windows, channels_last,
        x_ptr=x, y_ptr=y, x_strides=_strides(x, windows), y_strides=_strides(y, windows),
        indices_ptr=indices, CHOSEN=chosen,
    )  # fmt: skip


def avg_pool(
    plan: Plan, x: Spec, y: Spec, windows: Windows, channels_last: bool,
    count_padding: bool = True, divisor: int | None = None,
) -> None:  # fmt: skip
    _launch(
        plan, avg_pool_kernel, x, y, windows, channels_last,
        x_ptr=x, y_ptr=y, divisor=divisor, x_strides=_strides(x, windows), y_strides=_strides(y, windows),
        ADAPTIVE=windows.adaptive, COUNT_PADDING=count_padding,
    )  # fmt: skip


def pool_backward(
    plan: Plan, grad: Spec, dx: Spec, windows: Windows, channels_last: bool,
    count_padding: bool = True, divisor: int | None = None, indices: Spec | None = None,
) -> None:  # fmt: skip
    _launch(
        plan, pool_backward_kernel, grad, dx, windows, channels_last,
        grad_ptr=grad, dx_ptr=dx, grad_strides=_strides(grad, windows), dx_strides=_strides(dx, windows),
        indices_ptr=indices, indices_strides=None if indices is None else _strides(indices, windows),
        divisor=divisor, ADAPTIVE=windows.adaptive, COUNT_PADDING=count_padding,
    )  # fmt: skip


def _launch(
    plan: Plan, kernel: Any, source: Spec, result: Spec, windows: Windows, channels_last: bool, **arguments: Any
) -> None:
    """Cover `result` with tiles."""
    if not result.numel():
        return
    shape, is_backward = Ncdhw.of((1, *result.shape)[-windows.rank :]), kernel is pool_backward_kernel
    stride = windows.width.stride if is_backward and not channels_last else 0
    if channels_last and arguments.get("indices_ptr") is not None and not is_backward:
        tile = pixel_tile(plan.target, shape.c, source.dtype == torch.float64)
    else:
        tile = pool_tile(plan.target, shape.c if channels_last else shape.w, stride, source.dtype == torch.float64)
    if is_backward:
        arguments["PHASED"] = phased = tile.phased and stride > 0
        shape = shape._replace(w=cdiv(shape.w, stride)) if phased else shape
    plan.launch(
        kernel, (shape.tiles(channels_last, tile.rows, tile.columns),), **arguments,
        shape=shape, depth=windows.depth, height=windows.height, width=windows.width, CHANNELS_LAST=channels_last,
        INDEX=tl.int64 if _has_large_coordinates(windows) else index_type(source, result),
        BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns, num_warps=tile.warps,
    )  # fmt: skip


def _strides(images: Spec, windows: Windows) -> Ncdhw:
    return Ncdhw.of((0, *images.strides)[-windows.rank :])


def _has_large_coordinates(windows: Windows) -> bool:
    """Adaptive bounds multiply a position by a size. Others stay within a stride of the padded image."""
    axes = [axis for axis in (windows.depth, windows.height, windows.width) if axis is not None]
    if windows.adaptive:
        return max(axis.size * axis.pooled for axis in axes) > _LARGEST_32_BIT_COORDINATE
    return prod(axis.size + axis.taps * axis.dilation + axis.stride for axis in axes) > _LARGEST_32_BIT_COORDINATE
