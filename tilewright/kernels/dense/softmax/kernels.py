"""Softmax and log-softmax. A row that fits the tile is read once, and a longer one twice."""

import triton
import triton.language as tl

from tilewright.kernels.dense.softmax.formulas import (
    add_exponentials,
    program_rows,
    row_starts,
    tile_mask,
    tile_pointers,
)
from tilewright.kernels.shared.math import divide, widen


@triton.jit
def _normalized(shifted, total, LOG: tl.constexpr):
    if LOG:
        y = shifted - tl.log(total)[:, None]
    else:
        y = tl.exp(shifted) * divide(tl.full(total.shape, 1, total.dtype), total)[:, None]
    return y


@triton.jit
def softmax_forward(
    x_ptr,
    y_ptr,
    sizes,
    x_strides,
    y_strides,
    LOG: tl.constexpr,
    STREAMED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    outer, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    x_rows = row_starts(x_ptr, x_strides, sizes, outer, rows)
    y_rows = row_starts(y_ptr, y_strides, sizes, outer, rows)
    offs = tl.arange(0, BLOCK_COLUMNS).to(INDEX)
    if STREAMED:
        total = widen(tl.zeros([BLOCK_ROWS], x_ptr.dtype.element_ty))
        peak = total - float("inf")
        for start in range(0, tl.cast(sizes[0], INDEX), BLOCK_COLUMNS):
            mask = tile_mask(sizes, rows, start + offs)
            x = widen(tl.load(tile_pointers(x_rows, x_strides, start + offs), mask, float("-inf")))
            peak, total = add_exponentials(peak, total, x)
        for start in range(0, tl.cast(sizes[0], INDEX), BLOCK_COLUMNS):
            mask = tile_mask(sizes, rows, start + offs)
            x = widen(tl.load(tile_pointers(x_rows, x_strides, start + offs), mask, float("-inf")))
            tl.store(tile_pointers(y_rows, y_strides, start + offs), _normalized(x - peak[:, None], total, LOG), mask)
    else:
        mask = tile_mask(sizes, rows, offs)
        x = widen(tl.load(tile_pointers(x_rows, x_strides, offs), mask, float("-inf")))
        # The maximum drops a NaN, but the sum spreads it over the row.
        shifted = x - tl.max(x, 1)[:, None]
        tl.store(tile_pointers(y_rows, y_strides, offs), _normalized(shifted, tl.sum(tl.exp(shifted), 1), LOG), mask)


@triton.jit
def _row_sum(grad, y, LOG: tl.constexpr):
    return tl.sum(grad if LOG else grad * y, 1)


@triton.jit
def _input_gradient(grad, y, total, LOG: tl.constexpr):
    return grad - tl.exp(y) * total[:, None] if LOG else y * (grad - total[:, None])


@triton.jit
def softmax_backward(
    grad_ptr,
    y_ptr,
    dx_ptr,
    sizes,
    grad_strides,
    y_strides,
    dx_strides,
    LOG: tl.constexpr,
    STREAMED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    outer, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    grad_rows = row_starts(grad_ptr, grad_strides, sizes, outer, rows)
    y_rows = row_starts(y_ptr, y_strides, sizes, outer, rows)
    dx_rows = row_starts(dx_ptr, dx_strides, sizes, outer, rows)
    offs = tl.arange(0, BLOCK_COLUMNS).to(INDEX)
    if STREAMED:
        total = widen(tl.zeros([BLOCK_ROWS], y_ptr.dtype.element_ty))
        for start in range(0, tl.cast(sizes[0], INDEX), BLOCK_COLUMNS):
            mask = tile_mask(sizes, rows, start + offs)
            grad = widen(tl.load(tile_pointers(grad_rows, grad_strides, start + offs), mask, 0))
            y = widen(tl.load(tile_pointers(y_rows, y_strides, start + offs), mask, 0))
            total += _row_sum(grad, y, LOG)
        for start in range(0, tl.cast(sizes[0], INDEX), BLOCK_COLUMNS):
            mask = tile_mask(sizes, rows, start + offs)
            grad = widen(tl.load(tile_pointers(grad_rows, grad_strides, start + offs), mask, 0))
            y = widen(tl.load(tile_pointers(y_rows, y_strides, start + offs), mask, 0))
            tl.store(tile_pointers(dx_rows, dx_strides, start + offs), _input_gradient(grad, y, total, LOG), mask)
    else:
        mask = tile_mask(sizes, rows, offs)
        grad = widen(tl.load(tile_pointers(grad_rows, grad_strides, offs), mask, 0))
        y = widen(tl.load(tile_pointers(y_rows, y_strides, offs), mask, 0))
        tl.store(tile_pointers(dx_rows, dx_strides, offs), _input_gradient(grad, y, _row_sum(grad, y, LOG), LOG), mask)
