"""Pooling to one pixel: the mean over the last two dimensions, of a tensor of any rank."""

from typing import Any

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared.math import divide, widen
from tilewright.kernels.shared.rows import (
    Rows,
    RowTile,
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
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

# Summing a plane in two levels rounds less than one long running sum.
_SUMMED_TOGETHER = tl.constexpr(16)


@triton.jit
def plane_mean_kernel(
    x_ptr, y_ptr, sizes, x_strides, y_strides, lines, line_stride,
    INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """A plane is a row of the tile, or `lines` of them if its pixels are not evenly spaced."""
    outer, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    x_rows = row_starts(x_ptr, x_strides, sizes, outer, rows)
    total = widen(tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], x_ptr.dtype.element_ty))
    length = tl.cast(sizes.columns, INDEX)
    for line in range(tl.cast(lines, INDEX)):
        x_lines = x_rows + tl.cast(line, INDEX) * line_stride
        for segment in range(0, length, _SUMMED_TOGETHER * BLOCK_COLUMNS):
            part = tl.zeros_like(total)
            for start in range(segment, tl.minimum(segment + _SUMMED_TOGETHER * BLOCK_COLUMNS, length), BLOCK_COLUMNS):
                columns = start + tl.arange(0, BLOCK_COLUMNS).to(INDEX)
                part += widen(tl.load(tile_pointers(x_lines, x_strides, columns), tile_mask(sizes, rows, columns), 0))
            total += part
    area = tl.cast(lines * length, total.dtype)
    tl.store(row_starts(y_ptr, y_strides, sizes, outer, rows), divide(tl.sum(total, 1), area), rows < sizes.rows)


@triton.jit
def plane_mean_backward_kernel(
    grad_ptr, dx_ptr, sizes, grad_strides, dx_strides,
    INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    outer, rows = program_rows(sizes, BLOCK_ROWS, INDEX)
    grad = widen(tl.load(row_starts(grad_ptr, grad_strides, sizes, outer, rows), rows < sizes.rows, 0))
    share = divide(grad, tl.cast(sizes.columns, grad.dtype))[:, None]
    dx_rows = row_starts(dx_ptr, dx_strides, sizes, outer, rows)
    for start in range(0, tl.cast(sizes.columns, INDEX), BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(INDEX)
        tl.store(tile_pointers(dx_rows, dx_strides, columns), share, tile_mask(sizes, rows, columns))


@tunable(row_space("area"))
def plane_tile(target: Target, area: int, planes: int, interleaved: bool, is_double: bool) -> RowTile:
    if not target.is_cpu:
        return gpu_row_tile(target, area, planes, interleaved, 1024 if is_double else 2048, 8)
    # Each column keeps a running sum, so a large plane needs more of them to stay accurate.
    if interleaved and area <= 256:
        return RowTile(power_of_two(planes, 16, 256), 1, 1)
    if interleaved:
        return RowTile(power_of_two(planes, 16, 64), 16, 1)
    return RowTile(32, 16, 1) if area <= 256 else RowTile(4, 64, 1)


def plane_mean(plan: Plan, x: Spec, y: Spec) -> None:
    (height, width), (line_stride, step) = x.shape[-2:], x.strides[-2:]
    if width == 1:
        lines, length, step = 1, height, line_stride
    elif height == 1 or line_stride == width * step:
        lines, length = 1, height * width
    else:
        lines, length = height, width
    rows = rows_of((*x.shape[:-2], length), -1, (*x.strides[:-2], step), (*y.strides[:-2], 0))
    x_strides, y_strides = rows.strides
    _launch(
        plan, plane_mean_kernel, x, y, rows, x_ptr=x, y_ptr=y, x_strides=x_strides, y_strides=y_strides,
        lines=lines, line_stride=line_stride if lines != 1 else 0,
    )  # fmt: skip


def plane_mean_backward(plan: Plan, grad: Spec, dx: Spec) -> None:
    *outer, height, width = dx.shape
    rows = rows_of((*outer, height * width), -1, (*grad.strides[:-2], 0), (*dx.strides[:-2], dx.stride(-1)))
    grad_strides, dx_strides = rows.strides
    _launch(
        plan, plane_mean_backward_kernel, grad, dx, rows,
        grad_ptr=grad, dx_ptr=dx, grad_strides=grad_strides, dx_strides=dx_strides,
    )  # fmt: skip


def _launch(plan: Plan, kernel: Any, source: Spec, result: Spec, rows: Rows, **arguments: Any) -> None:
    sizes = rows.sizes
    tile = plane_tile(plan.target, sizes.columns, sizes.rows, rows.interleaved, source.dtype == torch.float64)
    grid = (rows.programs(tile.rows),)
    plan.launch(kernel, grid, **arguments, sizes=sizes, INDEX=index_type(source, result), **tile.options())
