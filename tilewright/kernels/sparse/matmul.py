"""A CSR matrix times a dense one, and the entries of a dense product that a CSR matrix names.

A batch's sparse matrices are stacked by rows, `height` to each. Dense operands are 3-D, with one matrix for each.
"""

from collections.abc import Iterator

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared.gather import load_ids, load_rows
from tilewright.kernels.shared.gather_reduce import (
    BagTile,
    Entries,
    Reduction,
    matrix_of,
    reduce_bags,
    stack_layout,
    stack_options,
    table_in_stack,
)
from tilewright.kernels.shared.math import widen
from tilewright.kernels.shared.merge_path import Rows, row_bounds, rows_before
from tilewright.kernels.shared.repack import transpose_into
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import cdiv, multiples_of_8, power_of_two
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec, dense_strides
from tilewright.runtime.targets import Target


@triton.jit
def _products(row_ptr, right, cols, found, columns):
    left = widen(tl.load(row_ptr + columns, columns < right.width, 0))
    return widen(load_rows(right.ptr, right, cols, found, columns)) * left[None, :]


@triton.jit(do_not_specialize=["table_rows", "row_count", "nnz", "height"])
def sample_product_kernel(
    table_ptr, table_rows, layout, left_ptr, left_layout, crow_ptr, col_ptr, out_ptr, row_count, nnz, height,
    alpha: tl.float64, IS_WIDE: tl.constexpr, TILE: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr, LEFT_MULTIPLES_OF_8: tl.constexpr,
):  # fmt: skip
    """For each entry, alpha times the dot product of its row of `left` and its column's row of the table."""
    LANES: tl.constexpr = TILE.ids
    COLUMNS: tl.constexpr = TILE.columns
    rows = Rows(crow_ptr, row_count + 1, row_count, nnz)
    place = tl.program_id(0).to(tl.int64) * TILE.share
    columns = tl.arange(0, COLUMNS).to(tl.int64)
    for row in range(tl.maximum(rows_before(rows, place) - 1, 0), rows_before(rows, place + TILE.share)):
        start, stop = row_bounds(rows, row)
        start, stop = tl.maximum(start, place - row - 1), tl.minimum(stop, place + TILE.share - row - 1)
        matrix = matrix_of(row, height)
        left = table_in_stack(left_ptr, height, left_layout, matrix, LEFT_MULTIPLES_OF_8)
        right = table_in_stack(table_ptr, table_rows, layout, matrix, MULTIPLES_OF_8)
        row_ptr = left.ptr + (row - matrix * height) * left.row_stride
        for entry in range(start, stop, LANES):
            entries = entry + tl.arange(0, LANES).to(tl.int64)
            present = entries < stop if LANES > 1 else tl.full([1], True, tl.int1)
            cols, found = load_ids(col_ptr, entries, present, table_rows)
            total = _products(row_ptr, right, cols, found, columns)
            if IS_WIDE:
                for column in range(COLUMNS, right.width, COLUMNS):
                    total += _products(row_ptr, right, cols, found, column + columns)
            tl.store(out_ptr + entries, tl.sum(total, 1) * tl.full([], alpha, total.dtype), present)


@TileChoice
def product_tile(target: Target, width: int) -> BagTile:
    if target.is_cpu:
        # One entry at a time wastes nothing on short rows, and prefetching keeps several in flight.
        columns = 1 if width == 1 else power_of_two(width, 16, 128)
        return BagTile(ids=1, columns=columns, share=1024 if width == 1 else 256)
    if width == 1:
        return BagTile(ids=target.warp_size, columns=1, share=128)
    # A warp to a share. Eight elements a thread make one 128-bit load of a 16-bit operand.
    columns = power_of_two(width, 8, 256)
    # Every share has room for the sum of a piece, so wide operands take long shares.
    return BagTile(max(2, 8 * target.warp_size // columns), columns, share=max(64, columns))


def _with_adjacent_columns(plan: Plan, dense: Spec) -> Spec:
    """Each row is read many times, so a copy pays."""
    matrices, rows, width = dense.shape
    if dense.stride(2) == 1 or width <= 1:
        return dense
    if dense.stride(0) == 0 and matrices > 1:
        return _with_adjacent_columns(plan, dense[:1]).expand(dense.shape)
    if not (dense.mT.is_contiguous() and rows):
        return plan.contiguous(dense)
    transpose_into(plan, dense, out := plan.empty(dense.shape, dense.dtype), matrices, width, rows)
    return out


@planned
def multiply(
    plan: Plan,
    crow: Spec,
    col: Spec,
    order: Spec | None,
    values: Spec,
    dense: Spec,
    addend: Spec | None,
    height: int,
    by_columns: bool,
    alpha: Scalar,
    beta: Scalar,
) -> Iterator[Spec]:
    """alpha * (sparse @ dense) + beta * addend, where the sparse values are `values[order]`, of any float type."""
    matrices, depth, width = dense.shape
    shape = matrices, height, width
    yield (out := plan.empty_strided(shape, dense_strides(shape, (1, 2, 0) if by_columns else None), dense.dtype))
    if not out.numel():
        return
    by_rows = out if out.is_contiguous() else plan.empty(shape, dense.dtype)
    entries = Entries(col if depth else col[:0], plan.contiguous(values), order)
    dense, tile = _with_adjacent_columns(plan, dense), product_tile(plan.target, width)
    reduce_bags(plan, dense, crow, entries, Reduction(by_rows), tile, addend=addend, alpha=alpha, beta=beta)
    if by_rows is not out:
        transpose_into(plan, by_rows, out, matrices, height, width)


@planned
def sample(
    plan: Plan, crow: Spec, col: Spec, left: Spec, right: Spec, alpha: Scalar, dtype: torch.dtype
) -> Iterator[Spec]:
    """The entries of alpha * (left @ right.mT) that the indices name."""
    yield (out := plan.empty(col.shape, dtype))
    if not (col.numel() and left.numel() and right.numel()):
        plan.fill(out, 0)
        return
    (matrices, height, width), nnz = left.shape, len(col)
    left, right = _with_adjacent_columns(plan, left), _with_adjacent_columns(plan, right)
    tile, left_layout = product_tile(plan.target, width), stack_layout(left)
    plan.launch(
        sample_product_kernel,
        (cdiv(matrices * height + nnz, tile.share),),
        left_ptr=left,
        left_layout=left_layout,
        crow_ptr=crow,
        col_ptr=col,
        out_ptr=out,
        row_count=matrices * height,
        nnz=nnz,
        height=height,
        alpha=alpha,
        IS_WIDE=width > tile.columns,
        LEFT_MULTIPLES_OF_8=multiples_of_8(plan.target, *left_layout),
        **stack_options(plan.target, right, tile),
    )
