"""Pooling. Backward, each input element gathers from the windows that cover it, so nothing needs an atomic."""

import triton
import triton.language as tl

from tilewright.kernels.dense.pooling.formulas import (
    averaged,
    coordinates,
    covering_columns,
    covering_windows,
    offsets,
    window_bounds,
    within,
)
from tilewright.kernels.shared.math import cdiv, divide, maximum, widen
from tilewright.kernels.shared.rows import program_rows, row_starts, tile_mask, tile_pointers

# Summing a plane in two levels rounds less than one long running sum.
_SUMMED_TOGETHER = tl.constexpr(16)


@triton.jit
def _first_tap_inside(start, axis):
    return start + cdiv(tl.maximum(-start, 0), axis.dilation) * axis.dilation


@triton.jit
def max_pool_forward(
    x_ptr,
    y_ptr,
    indices_ptr,
    shape,
    x_strides,
    y_strides,
    height,
    width,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """As in PyTorch, the index is that of the last NaN, or else of the first maximum."""
    n, c, oh, ow, mask = coordinates(shape, CHANNELS_LAST, BLOCK_ROWS, BLOCK_COLUMNS, INDEX)
    top, left = oh * height.stride - height.padding, ow * width.stride - width.padding
    best = widen(tl.full([BLOCK_ROWS, BLOCK_COLUMNS], float("-inf"), x_ptr.dtype.element_ty))
    first = _first_tap_inside(top, height) * width.size + _first_tap_inside(left, width)
    index = tl.broadcast_to(first, best.shape)
    for i in range(height.taps):
        for j in range(width.taps):
            h, w = top + i * height.dilation, left + j * width.dilation
            inside = mask & within(h, height.size) & within(w, width.size)
            x = widen(tl.load(x_ptr + offsets(x_strides, n, c, h, w), inside, float("-inf")))
            if indices_ptr is not None:
                index = tl.where((x > best) | (x != x), h * width.size + w, index)
            best = maximum(best, x)
    offs = offsets(y_strides, n, c, oh, ow)
    tl.store(y_ptr + offs, best, mask)
    if indices_ptr is not None:
        tl.store(indices_ptr + offs, index, mask)


@triton.jit
def max_pool_backward(
    grad_ptr,
    dx_ptr,
    indices_ptr,
    indices_strides,
    shape,
    grad_strides,
    dx_strides,
    height,
    width,
    PHASED: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    n, c, h, step, mask = coordinates(shape, CHANNELS_LAST, BLOCK_ROWS, BLOCK_COLUMNS, INDEX)
    last_h, count_h = covering_windows(h, height, False)
    for phase in range(width.stride if PHASED else 1):
        w, last_w, count_w, most_w = covering_columns(step, phase, width, False, PHASED)
        total = widen(tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], grad_ptr.dtype.element_ty))
        for i in range(height.overlap):
            for j in range(most_w):
                oh, ow = last_h - i, last_w - j
                covers = mask & (i < count_h) & (j < count_w) & within(oh, height.pooled) & within(ow, width.pooled)
                index = tl.load(indices_ptr + offsets(indices_strides, n, c, oh, ow), covers, 0).to(INDEX)
                grad = widen(tl.load(grad_ptr + offsets(grad_strides, n, c, oh, ow), covers, 0))
                # A dilated window can miss a narrow image altogether. Its index then names some other element.
                is_tap = (w + width.padding - ow * width.stride) % width.dilation == 0
                total += tl.where((index == h * width.size + w) & is_tap, grad, 0)
        tl.store(dx_ptr + offsets(dx_strides, n, c, h, w), total, mask & (w < width.size))


@triton.jit
def avg_pool_forward(
    x_ptr,
    y_ptr,
    divisor,
    shape,
    x_strides,
    y_strides,
    height,
    width,
    ADAPTIVE: tl.constexpr,
    COUNT_PADDING: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    n, c, oh, ow, mask = coordinates(shape, CHANNELS_LAST, BLOCK_ROWS, BLOCK_COLUMNS, INDEX)
    top, bottom = window_bounds(oh, height, ADAPTIVE)
    left, right = window_bounds(ow, width, ADAPTIVE)
    if not ADAPTIVE:
        bottom, right = height.size, width.size
    total = widen(tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], x_ptr.dtype.element_ty))
    for i in range(height.taps):
        for j in range(width.taps):
            h, w = top + i, left + j
            inside = mask & within(h, bottom) & within(w, right)
            total += widen(tl.load(x_ptr + offsets(x_strides, n, c, h, w), inside, 0))
    mean = averaged(total, oh, ow, height, width, divisor, ADAPTIVE, COUNT_PADDING)
    tl.store(y_ptr + offsets(y_strides, n, c, oh, ow), mean, mask)


@triton.jit
def avg_pool_backward(
    grad_ptr,
    dx_ptr,
    divisor,
    shape,
    grad_strides,
    dx_strides,
    height,
    width,
    ADAPTIVE: tl.constexpr,
    COUNT_PADDING: tl.constexpr,
    PHASED: tl.constexpr,
    CHANNELS_LAST: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    n, c, h, step, mask = coordinates(shape, CHANNELS_LAST, BLOCK_ROWS, BLOCK_COLUMNS, INDEX)
    last_h, count_h = covering_windows(h, height, ADAPTIVE)
    for phase in range(width.stride if PHASED else 1):
        w, last_w, count_w, most_w = covering_columns(step, phase, width, ADAPTIVE, PHASED)
        total = widen(tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], grad_ptr.dtype.element_ty))
        for i in range(height.overlap):
            for j in range(most_w):
                oh, ow = last_h - i, last_w - j
                covers = mask & (i < count_h) & (j < count_w) & within(oh, height.pooled) & within(ow, width.pooled)
                grad = widen(tl.load(grad_ptr + offsets(grad_strides, n, c, oh, ow), covers, 0))
                total += averaged(grad, oh, ow, height, width, divisor, ADAPTIVE, COUNT_PADDING)
        tl.store(dx_ptr + offsets(dx_strides, n, c, h, w), total, mask & (w < width.size))


@triton.jit
def plane_mean(
    x_ptr,
    y_ptr,
    sizes,
    x_strides,
    y_strides,
    lines,
    line_stride,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Pooling to one pixel. A plane is a row of the tile, or `lines` of them if its pixels are not evenly spaced."""
    outer, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    x_rows = row_starts(x_ptr, x_strides, sizes, outer, rows)
    total = widen(tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], x_ptr.dtype.element_ty))
    length = tl.cast(sizes[0], INDEX)
    for line in range(tl.cast(lines, INDEX)):
        x_lines = x_rows + tl.cast(line, INDEX) * line_stride
        for segment in range(0, length, _SUMMED_TOGETHER * BLOCK_COLUMNS):
            part = tl.zeros_like(total)
            for start in range(segment, tl.minimum(segment + _SUMMED_TOGETHER * BLOCK_COLUMNS, length), BLOCK_COLUMNS):
                columns = start + tl.arange(0, BLOCK_COLUMNS).to(INDEX)
                part += widen(tl.load(tile_pointers(x_lines, x_strides, columns), tile_mask(sizes, rows, columns), 0))
            total += part
    area = tl.cast(lines * length, total.dtype)
    tl.store(row_starts(y_ptr, y_strides, sizes, outer, rows), divide(tl.sum(total, 1), area), rows < sizes[1])


@triton.jit
def plane_mean_backward(
    grad_ptr,
    dx_ptr,
    sizes,
    grad_strides,
    dx_strides,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    outer, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    grad = widen(tl.load(row_starts(grad_ptr, grad_strides, sizes, outer, rows), rows < sizes[1], 0))
    share = divide(grad, tl.cast(sizes[0], grad.dtype))[:, None]
    dx_rows = row_starts(dx_ptr, dx_strides, sizes, outer, rows)
    for start in range(0, tl.cast(sizes[0], INDEX), BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(INDEX)
        tl.store(tile_pointers(dx_rows, dx_strides, columns), share, tile_mask(sizes, rows, columns))
