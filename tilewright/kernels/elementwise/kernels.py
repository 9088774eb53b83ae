"""The elementwise skeleton, and the sum that undoes a broadcast. Tuples of sizes and strides run innermost first."""

import triton
import triton.language as tl

from tilewright.kernels import math


@triton.jit
def strided_offset(index, sizes, strides):
    """Where the element with this flat index lies. A single dimension needs no division, and so stays contiguous."""
    offset = index * 0
    for dim in tl.static_range(len(sizes)):
        if dim + 1 < len(sizes):
            offset += index % sizes[dim] * strides[dim]
            index = index // sizes[dim]
        else:
            offset += index * strides[dim]
    return offset


@triton.jit
def locate_rows(
    ptrs,
    row_strides,
    plane_strides,
    columns,
    rows,
    row_sizes,
    plane_sizes,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """This program's tile: where its rows start in each operand, its columns, and which of its rows exist."""
    program = tl.program_id(0).to(INDEX)
    column_tiles, row_tiles = tl.cdiv(columns, BLOCK_COLUMNS), tl.cdiv(rows, BLOCK_ROWS)
    offs_column = program % column_tiles * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    offs_row = program // column_tiles % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    plane = program // column_tiles // row_tiles
    row_ptrs = ()
    for i in tl.static_range(len(ptrs)):
        plane_ptr = ptrs[i] + strided_offset(plane, plane_sizes, plane_strides[i])
        row_ptrs += (plane_ptr + strided_offset(offs_row, row_sizes, row_strides[i]),)
    return row_ptrs, offs_column, offs_row < rows


@triton.jit
def map_kernel(
    ptrs,
    column_strides,
    row_strides,
    plane_strides,
    columns,
    rows,
    row_sizes,
    plane_sizes,
    parameter: tl.float64,
    FORMULA: tl.constexpr,
    VALUE: tl.constexpr,
    BACKWARD: tl.constexpr,
    CURVATURE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    """`ptrs` holds the outputs and then the inputs. An input that is constant along a row has no column stride."""
    row_ptrs, offs_column, row_mask = locate_rows(
        ptrs, row_strides, plane_strides, columns, rows, row_sizes, plane_sizes, INDEX, BLOCK_ROWS, BLOCK_COLUMNS
    )
    mask = row_mask & (offs_column < columns)

    inputs = ()
    for i in tl.static_range(OUTPUTS, len(ptrs)):
        if column_strides[i] is None:
            tile = tl.load(row_ptrs[i], row_mask, other=0)
        else:
            tile = tl.load(row_ptrs[i] + offs_column * column_strides[i], mask, other=0)
        if ptrs[0].dtype.element_ty == tl.float64:
            inputs += (tile.to(tl.float64),)
        else:
            inputs += (tile.to(tl.float32),)

    results = FORMULA(inputs, tl.full((), parameter, inputs[0].dtype), VALUE, BACKWARD, CURVATURE)
    for i in tl.static_range(OUTPUTS):
        tl.store(row_ptrs[i] + offs_column * column_strides[i], results[i], mask)


@triton.jit
def sum_kernel(
    out_ptr,
    x_ptr,
    kept,
    kept_stride,
    out_stride,
    summed,
    summed_stride,
    outer_kept_sizes,
    outer_kept_strides,
    outer_out_strides,
    outer_summed_sizes,
    outer_summed_strides,
    steps,
    steps_per_split,
    split_stride,
    AXIS: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_KEPT: tl.constexpr,
    BLOCK_SUMMED: tl.constexpr,
):
    """A tile spans one kept and one summed dimension, the latter along `AXIS`. Each split writes sums of its own."""
    program = tl.program_id(0).to(INDEX)
    kept_tiles, summed_tiles = tl.cdiv(kept, BLOCK_KEPT), tl.cdiv(summed, BLOCK_SUMMED)
    splits = tl.cdiv(steps, steps_per_split)
    offs_kept = program % kept_tiles * BLOCK_KEPT + tl.arange(0, BLOCK_KEPT)
    split = program // kept_tiles % splits
    outer = program // kept_tiles // splits

    x_ptr += strided_offset(outer, outer_kept_sizes, outer_kept_strides)
    kept_index = tl.expand_dims(offs_kept, AXIS)
    lanes = tl.expand_dims(tl.arange(0, BLOCK_SUMMED), 1 - AXIS)
    total = math.widen(tl.zeros((kept_index + lanes).shape, x_ptr.dtype.element_ty))
    first = split * steps_per_split
    for step in range(first, tl.minimum(first + steps_per_split, steps)):
        # Triton's interpreter counts with Python's integers.
        position = tl.cast(step, INDEX)
        summed_index = position % summed_tiles * BLOCK_SUMMED + lanes
        start = x_ptr + strided_offset(position // summed_tiles, outer_summed_sizes, outer_summed_strides)
        mask = (kept_index < kept) & (summed_index < summed)
        total += math.widen(tl.load(start + kept_index * kept_stride + summed_index * summed_stride, mask, other=0))

    out_ptr += split * split_stride + strided_offset(outer, outer_kept_sizes, outer_out_strides)
    tl.store(out_ptr + offs_kept * out_stride, tl.sum(total, AXIS), offs_kept < kept)
