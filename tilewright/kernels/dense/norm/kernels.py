"""Layer and RMS norm of rows. One that fits the tile is read once, and a longer one is streamed in each pass.

Inputs have a stride between rows, and results are contiguous. A streamed row keeps its running sums in float64.
"""

import triton
import triton.language as tl

from tilewright.kernels.dense.norm.formulas import (
    average,
    input_gradient,
    load_statistics,
    shift_and_scale,
    standardized,
    store_statistics,
)


@triton.jit
def _place(rows, columns, count, length):
    return rows, columns, (rows < count)[:, None] & (columns < length)[None, :]


@triton.jit
def _load(ptr, stride, place, dtype: tl.constexpr):
    rows, columns, mask = place
    return tl.load(ptr + rows[:, None] * stride + columns[None, :], mask, 0).to(dtype)


@triton.jit
def _store(ptr, stride, place, value):
    rows, columns, mask = place
    tl.store(ptr + rows[:, None] * stride + columns[None, :], value, mask)


@triton.jit
def _load_input(x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, place, dtype: tl.constexpr):
    x = _load(x_ptr, x_stride, place, dtype)
    if residual_ptr is not None:
        # Rounded as it is stored, since the backward pass reads the stored sum.
        x = (x + _load(residual_ptr, residual_stride, place, dtype)).to(sum_ptr.dtype.element_ty).to(dtype)
    return x


@triton.jit
def _weighted(x, weight_ptr, columns, length):
    if weight_ptr is not None:
        x *= tl.load(weight_ptr + columns, columns < length, 0).to(x.dtype)[None, :]
    return x


@triton.jit
def _moments(x, pivot, place, CENTERED: tl.constexpr, RAGGED: tl.constexpr):
    total = tl.zeros_like(pivot)
    if CENTERED:
        x -= pivot[:, None]
        if RAGGED:
            x = tl.where(place[2], x, 0)
        total = tl.sum(x, 1)
    return total, tl.sum(x * x, 1)


@triton.jit
def _store_results(x, statistics, y_ptr, sum_ptr, weight_ptr, bias_ptr, length, place, CENTERED: tl.constexpr):
    columns = place[1]
    y = _weighted(standardized(x, statistics, CENTERED), weight_ptr, columns, length)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + columns, columns < length, 0).to(x.dtype)[None, :]
    if sum_ptr is not None:
        _store(sum_ptr, length, place, x)
    _store(y_ptr, length, place, y)


@triton.jit(do_not_specialize=["count"])
def row_norm_forward(
    x_ptr,
    residual_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    sum_ptr,
    statistics_ptr,
    count,
    length,
    x_stride,
    residual_stride,
    eps: tl.float64,
    CENTERED: tl.constexpr,
    RAGGED: tl.constexpr,
    STREAMED: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    dtype: tl.constexpr = statistics_ptr.dtype.element_ty
    rows = tl.program_id(0).to(INDEX) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    offs = tl.arange(0, BLOCK_COLUMNS).to(INDEX)
    pivot = tl.zeros([BLOCK_ROWS], dtype)
    if STREAMED:
        if CENTERED:
            for start in range(0, tl.cast(length, INDEX), BLOCK_COLUMNS):
                place = _place(rows, start + offs, count, length)
                pivot += tl.sum(_load_input(x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, place, dtype), 1)
            pivot = average(pivot, length)
        total, squares = tl.zeros([BLOCK_ROWS], tl.float64), tl.zeros([BLOCK_ROWS], tl.float64)
        for start in range(0, tl.cast(length, INDEX), BLOCK_COLUMNS):
            place = _place(rows, start + offs, count, length)
            x = _load_input(x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, place, dtype)
            more_total, more_squares = _moments(x, pivot, place, CENTERED, RAGGED)
            total, squares = total + more_total, squares + more_squares
        shift, scale = shift_and_scale(total.to(dtype), squares.to(dtype), length, eps)
        for start in range(0, tl.cast(length, INDEX), BLOCK_COLUMNS):
            place = _place(rows, start + offs, count, length)
            x = _load_input(x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, place, dtype)
            _store_results(x, (pivot, shift, scale), y_ptr, sum_ptr, weight_ptr, bias_ptr, length, place, CENTERED)
    else:
        place = _place(rows, offs, count, length)
        x = _load_input(x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, place, dtype)
        if CENTERED:
            pivot = average(tl.sum(x, 1), length)
        total, squares = _moments(x, pivot, place, CENTERED, RAGGED)
        shift, scale = shift_and_scale(total, squares, length, eps)
        _store_results(x, (pivot, shift, scale), y_ptr, sum_ptr, weight_ptr, bias_ptr, length, place, CENTERED)
    store_statistics(statistics_ptr, count, rows, rows < count, (pivot, shift, scale), CENTERED)


@triton.jit
def _store_input_gradient(dx, dx_ptr, sum_grad_ptr, sum_grad_stride, length, place):
    if sum_grad_ptr is not None:
        dx += _load(sum_grad_ptr, sum_grad_stride, place, dx.dtype)
    _store(dx_ptr, length, place, dx)


@triton.jit
def _store_column_sums(ptr, terms, program, columns, length):
    if ptr is not None:
        tl.store(ptr + program * length + columns, tl.sum(terms, 0), columns < length)


@triton.jit(do_not_specialize=["count", "steps"])
def row_norm_backward(
    grad_ptr,
    sum_grad_ptr,
    x_ptr,
    weight_ptr,
    statistics_ptr,
    dx_ptr,
    dweight_ptr,
    dbias_ptr,
    count,
    length,
    grad_stride,
    sum_grad_stride,
    x_stride,
    steps,
    CENTERED: tl.constexpr,
    PIECES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Each program writes a row of `dweight` and `dbias`. It holds `steps` blocks of rows in turn, or streams one."""
    dtype: tl.constexpr = statistics_ptr.dtype.element_ty
    program = tl.program_id(0).to(INDEX)
    offs = tl.arange(0, BLOCK_COLUMNS).to(INDEX)
    if PIECES == 0:
        rows = program * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        statistics = load_statistics(statistics_ptr, count, rows, rows < count, CENTERED)
        total, products = tl.zeros([BLOCK_ROWS], tl.float64), tl.zeros([BLOCK_ROWS], tl.float64)
        for start in range(0, tl.cast(length, INDEX), BLOCK_COLUMNS):
            place = _place(rows, start + offs, count, length)
            weighted = _weighted(_load(grad_ptr, grad_stride, place, dtype), weight_ptr, start + offs, length)
            if CENTERED:
                total += tl.sum(weighted, 1)
            products += tl.sum(weighted * standardized(_load(x_ptr, x_stride, place, dtype), statistics, CENTERED), 1)
        mean, overlap = average(total.to(dtype), length), average(products.to(dtype), length)
        for start in range(0, tl.cast(length, INDEX), BLOCK_COLUMNS):
            place = _place(rows, start + offs, count, length)
            grad = _load(grad_ptr, grad_stride, place, dtype)
            unit = standardized(_load(x_ptr, x_stride, place, dtype), statistics, CENTERED)
            weighted = _weighted(grad, weight_ptr, start + offs, length)
            dx = input_gradient(weighted, unit, mean, overlap, statistics[2], CENTERED)
            _store_input_gradient(dx, dx_ptr, sum_grad_ptr, sum_grad_stride, length, place)
            _store_column_sums(dweight_ptr, grad * unit, program, start + offs, length)
            _store_column_sums(dbias_ptr, grad, program, start + offs, length)
    else:
        # For each piece, the weight's and then the bias's.
        sums = ()
        for _ in tl.static_range(2 * PIECES):
            sums += (tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], dtype),)
        first = program * steps * BLOCK_ROWS
        for start in range(first, tl.minimum(first + steps * BLOCK_ROWS, count), BLOCK_ROWS):
            rows = start + tl.arange(0, BLOCK_ROWS).to(INDEX)
            statistics = load_statistics(statistics_ptr, count, rows, rows < count, CENTERED)
            total, products = tl.zeros([BLOCK_ROWS], dtype), tl.zeros([BLOCK_ROWS], dtype)
            held, new_sums = (), ()
            for piece in tl.static_range(PIECES):
                place = _place(rows, piece * BLOCK_COLUMNS + offs, count, length)
                grad = _load(grad_ptr, grad_stride, place, dtype)
                unit = standardized(_load(x_ptr, x_stride, place, dtype), statistics, CENTERED)
                weighted = _weighted(grad, weight_ptr, place[1], length)
                total, products = total + tl.sum(weighted, 1), products + tl.sum(weighted * unit, 1)
                held += (weighted, unit)
                new_sums += (sums[2 * piece] + grad * unit, sums[2 * piece + 1] + grad)
            sums = new_sums
            mean, overlap = average(total, length), average(products, length)
            for piece in tl.static_range(PIECES):
                place = _place(rows, piece * BLOCK_COLUMNS + offs, count, length)
                dx = input_gradient(held[2 * piece], held[2 * piece + 1], mean, overlap, statistics[2], CENTERED)
                _store_input_gradient(dx, dx_ptr, sum_grad_ptr, sum_grad_stride, length, place)
        for piece in tl.static_range(PIECES):
            _store_column_sums(dweight_ptr, sums[2 * piece], program, piece * BLOCK_COLUMNS + offs, length)
            _store_column_sums(dbias_ptr, sums[2 * piece + 1], program, piece * BLOCK_COLUMNS + offs, length)


@triton.jit
def _sum_parts(parts_ptr, out_ptr, parts, length, columns, BLOCK_PARTS: tl.constexpr, INDEX: tl.constexpr):
    if out_ptr is not None:
        total = tl.zeros(columns.shape, tl.float64)
        for start in range(0, tl.cast(parts, INDEX), BLOCK_PARTS):
            place = _place(start + tl.arange(0, BLOCK_PARTS).to(INDEX), columns, parts, length)
            total += tl.sum(_load(parts_ptr, length, place, parts_ptr.dtype.element_ty), 0)
        tl.store(out_ptr + columns, total.to(parts_ptr.dtype.element_ty), columns < length)


@triton.jit(do_not_specialize=["parts"])
def sum_affine_parts(
    weight_parts_ptr,
    bias_parts_ptr,
    dweight_ptr,
    dbias_ptr,
    parts,
    length,
    BLOCK_PARTS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Add up the rows of both parameters' partial gradients, in order."""
    columns = tl.program_id(0).to(INDEX) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    _sum_parts(weight_parts_ptr, dweight_ptr, parts, length, columns, BLOCK_PARTS, INDEX)
    _sum_parts(bias_parts_ptr, dbias_ptr, parts, length, columns, BLOCK_PARTS, INDEX)
