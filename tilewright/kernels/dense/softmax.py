"""Softmax and log-softmax. A row that fits the tile is read once, and a longer one is streamed through it twice."""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared.math import divide, widen
from tilewright.kernels.shared.rows import (
    RowTile,
    add_exponentials,
    gpu_row_tile,
    program_rows,
    row_starts,
    rows_of,
    tile_mask,
    tile_pointers,
)
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.limits import row_space
from tilewright.kernels.tiling.sizes import index_type, power_of_two
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target


@triton.jit
def _normalized(shifted, total, LOG: tl.constexpr):
    if LOG:
        y = shifted - tl.log(total)[:, None]
    else:
        y = tl.exp(shifted) * divide(tl.full(total.shape, 1, total.dtype), total)[:, None]
    return y


@triton.jit
def softmax_forward_kernel(
    x_ptr, y_ptr, sizes, x_strides, y_strides, LOG: tl.constexpr,
    STREAMED: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    outer, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    x_rows = row_starts(x_ptr, x_strides, sizes, outer, rows)
    y_rows = row_starts(y_ptr, y_strides, sizes, outer, rows)
    offs = tl.arange(0, BLOCK_COLUMNS).to(INDEX)
    if STREAMED:
        total = widen(tl.zeros([BLOCK_ROWS], x_ptr.dtype.element_ty))
        peak = total - float("inf")
        for start in range(0, tl.cast(sizes.columns, INDEX), BLOCK_COLUMNS):
            mask = tile_mask(sizes, rows, start + offs)
            x = widen(tl.load(tile_pointers(x_rows, x_strides, start + offs), mask, float("-inf")))
            peak, total = add_exponentials(peak, total, x)
        for start in range(0, tl.cast(sizes.columns, INDEX), BLOCK_COLUMNS):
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
def softmax_backward_kernel(
    grad_ptr, y_ptr, dx_ptr, sizes, grad_strides, y_strides, dx_strides, LOG: tl.constexpr,
    STREAMED: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    outer, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    grad_rows = row_starts(grad_ptr, grad_strides, sizes, outer, rows)
    y_rows = row_starts(y_ptr, y_strides, sizes, outer, rows)
    dx_rows = row_starts(dx_ptr, dx_strides, sizes, outer, rows)
    offs = tl.arange(0, BLOCK_COLUMNS).to(INDEX)
    if STREAMED:
        total = widen(tl.zeros([BLOCK_ROWS], y_ptr.dtype.element_ty))
        for start in range(0, tl.cast(sizes.columns, INDEX), BLOCK_COLUMNS):
            mask = tile_mask(sizes, rows, start + offs)
            grad = widen(tl.load(tile_pointers(grad_rows, grad_strides, start + offs), mask, 0))
            y = widen(tl.load(tile_pointers(y_rows, y_strides, start + offs), mask, 0))
            total += _row_sum(grad, y, LOG)
        for start in range(0, tl.cast(sizes.columns, INDEX), BLOCK_COLUMNS):
            mask = tile_mask(sizes, rows, start + offs)
            grad = widen(tl.load(tile_pointers(grad_rows, grad_strides, start + offs), mask, 0))
            y = widen(tl.load(tile_pointers(y_rows, y_strides, start + offs), mask, 0))
            tl.store(tile_pointers(dx_rows, dx_strides, start + offs), _input_gradient(grad, y, total, LOG), mask)
    else:
        mask = tile_mask(sizes, rows, offs)
        grad = widen(tl.load(tile_pointers(grad_rows, grad_strides, offs), mask, 0))
        y = widen(tl.load(tile_pointers(y_rows, y_strides, offs), mask, 0))
        tl.store(tile_pointers(dx_rows, dx_strides, offs), _input_gradient(grad, y, _row_sum(grad, y, LOG), LOG), mask)


@tunable(row_space("length"))
def softmax_tile(target: Target, length: int, count: int, interleaved: bool, is_double: bool) -> RowTile:
    if not target.is_cpu:
        largest, per_thread = (2048, 4) if is_double else (4096 if interleaved else 16384, 16)
        return gpu_row_tile(target, length, count, interleaved, largest, per_thread)
    if interleaved:
        return RowTile(power_of_two(count, 16, 128), power_of_two(length, 2) if length <= 128 else 16, 1)
    columns = power_of_two(length, 2)
    # Masked columns cost as much as real ones. Past a quarter of a long row, a second pass is cheaper.
    if columns > 16384 or (columns > 512 and 4 * length < 3 * columns):
        return RowTile(1, 256, 1)
    return RowTile(max(1024 // columns, 1), columns, 1)


@planned
def softmax_forward(plan: Plan, x: Spec, dim: int, log: bool, dtype: torch.dtype) -> Iterator[Spec]:
    """The result is contiguous, as PyTorch's is."""
    y = plan.empty(x.shape, dtype)
    yield y
    if not x.numel():
        return
    rows = rows_of(x.shape, dim, x.strides, y.strides)
    sizes, (x_strides, y_strides) = rows.sizes, rows.strides
    tile = softmax_tile(plan.target, sizes.columns, sizes.rows, rows.interleaved, x.dtype == torch.float64)
    plan.launch(
        softmax_forward_kernel, (rows.programs(tile.rows),),
        x_ptr=x, y_ptr=y, sizes=sizes, x_strides=x_strides, y_strides=y_strides,
        LOG=log, STREAMED=sizes.columns > tile.columns, INDEX=index_type(x, y), **tile.options(),
    )  # fmt: skip


@planned
def softmax_backward(plan: Plan, grad: Spec, y: Spec, dim: int, log: bool, dtype: torch.dtype) -> Iterator[Spec]:
    dx = plan.empty(y.shape, dtype)
    yield dx
    if not y.numel():
        return
    rows = rows_of(y.shape, dim, grad.strides, y.strides, dx.strides)
    sizes, (grad_strides, y_strides, dx_strides) = rows.sizes, rows.strides
    tile = softmax_tile(plan.target, sizes.columns, sizes.rows, rows.interleaved, y.dtype == torch.float64)
    plan.launch(
        softmax_backward_kernel, (rows.programs(tile.rows),),
        grad_ptr=grad, y_ptr=y, dx_ptr=dx,
        sizes=sizes, grad_strides=grad_strides, y_strides=y_strides, dx_strides=dx_strides,
        LOG=log, STREAMED=sizes.columns > tile.columns, INDEX=index_type(grad, y, dx), **tile.options(),
    )  # fmt: skip
