"""The elementwise skeleton, and the sum that undoes a broadcast. Tuples of sizes and strides run innermost first."""

# Tuples grow as a kernel is compiled.
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from tilewright.kernels.shared import math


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
def _locate_in_layout(starts, layout, tile, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """An operand that is constant along a row gets one pointer a row."""
    column_tiles, row_tiles = math.cdiv(layout.columns, BLOCK_COLUMNS), math.cdiv(layout.rows, BLOCK_ROWS)
    offs_column = tile % column_tiles * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    offs_row = tile // column_tiles % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    plane = tile // column_tiles // row_tiles
    row_mask = offs_row < layout.rows
    ptrs, masks = (), ()
    for i in tl.static_range(len(starts)):
        plane_ptr = starts[i] + strided_offset(plane, layout.plane_sizes, layout.plane_strides[i])
        row_ptrs = plane_ptr + strided_offset(offs_row, layout.row_sizes, layout.row_strides[i])
        if len(layout.column_strides[i]) == 0:
            ptrs += (row_ptrs,)
            masks += (row_mask,)
        else:
            ptrs += (row_ptrs[:, None] + offs_column * layout.column_strides[i][0],)
            masks += (row_mask[:, None] & (offs_column < layout.columns),)
    return ptrs, masks


@triton.jit
def locate(starts, size, layout, tile, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """The tile's pointers into each operand, and their masks. With an empty `layout` they are a run of `size`."""
    if len(layout) > 0:
        ptrs, masks = _locate_in_layout(starts, layout, tile, BLOCK_ROWS, BLOCK_COLUMNS)
    else:
        offs = tile * (BLOCK_ROWS * BLOCK_COLUMNS) + tl.arange(0, BLOCK_ROWS * BLOCK_COLUMNS)[None, :]
        ptrs, masks = (), ()
        for i in tl.static_range(len(starts)):
            ptrs += (starts[i] + offs,)
            masks += (offs < size,)
    return ptrs, masks


@triton.jit
def load_tile(ptrs, mask, DTYPE: tl.constexpr):
    """One value a row is loaded as a vector. As a column, a GPU would load it again for each element of the row."""
    values = tl.load(ptrs, mask, other=0).to(DTYPE)
    if len(ptrs.shape) == 1:
        values = values[:, None]
    return values


@triton.jit
def count_tiles(size, layout, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    if len(layout) > 0:
        tiles = tl.cast(math.cdiv(layout.columns, BLOCK_COLUMNS), INDEX) * math.cdiv(layout.rows, BLOCK_ROWS)
        for dim in tl.static_range(len(layout.plane_sizes)):
            tiles *= layout.plane_sizes[dim]
    else:
        tiles = math.cdiv(tl.cast(size, INDEX), BLOCK_ROWS * BLOCK_COLUMNS)
    return tiles


@triton.jit
def map_kernel(
    starts,
    size,
    layout,
    parameter: tl.float64,
    FORMULA: tl.constexpr,
    VALUE: tl.constexpr,
    BACKWARD: tl.constexpr,
    CURVATURE: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INDEX: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
):
    """`starts` points to the outputs and then the inputs. A program takes `STEPS` tiles, one after the other."""
    dtype: tl.constexpr = tl.float64 if starts[0].dtype.element_ty == tl.float64 else tl.float32
    first = tl.program_id(0).to(INDEX) * STEPS
    for step in range(tl.minimum(STEPS, count_tiles(size, layout, INDEX, BLOCK_ROWS, BLOCK_COLUMNS) - first)):
        ptrs, masks = locate(starts, size, layout, first + step, BLOCK_ROWS, BLOCK_COLUMNS)
        inputs = ()
        for i in tl.static_range(OUTPUTS, len(starts)):
            inputs += (load_tile(ptrs[i], masks[i], dtype),)
        results = FORMULA(inputs, tl.full((), parameter, dtype), VALUE, BACKWARD, CURVATURE)
        for i in tl.static_range(OUTPUTS):
            tl.store(ptrs[i], results[i], masks[i])


@triton.jit(do_not_specialize=["steps", "steps_per_split"])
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
    kept_tiles, summed_tiles = math.cdiv(kept, BLOCK_KEPT), math.cdiv(summed, BLOCK_SUMMED)
    splits = math.cdiv(steps, steps_per_split)
    offs_kept = program % kept_tiles * BLOCK_KEPT + tl.arange(0, BLOCK_KEPT)
    split = program // kept_tiles % splits
    outer = program // kept_tiles // splits

    x_ptr += strided_offset(outer, outer_kept_sizes, outer_kept_strides)
    kept_index = tl.expand_dims(offs_kept, AXIS)
    lanes = tl.expand_dims(tl.arange(0, BLOCK_SUMMED), 1 - AXIS)
    total = math.widen(tl.zeros((kept_index + lanes).shape, x_ptr.dtype.element_ty))
    first = split * steps_per_split
    for step in range(tl.minimum(steps_per_split, steps - first)):
        position = first + step
        summed_index = position % summed_tiles * BLOCK_SUMMED + lanes
        start = x_ptr + strided_offset(position // summed_tiles, outer_summed_sizes, outer_summed_strides)
        mask = (kept_index < kept) & (summed_index < summed)
        total += math.widen(tl.load(start + kept_index * kept_stride + summed_index * summed_stride, mask, other=0))

    out_ptr += split * split_stride + strided_offset(outer, outer_kept_sizes, outer_out_strides)
    tl.store(out_ptr + offs_kept * out_stride, tl.sum(total, AXIS), offs_kept < kept)
