"""Layer and RMS norm of rows. One that fits the tile is read once, and a longer one is streamed in each pass.

Inputs have a stride between rows, and results are contiguous. A streamed row keeps its running sums in float64.
"""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.dense.norm.formulas import (
    average,
    input_gradient,
    load_statistics,
    standardized,
    statistics_of,
    store_statistics,
)
from tilewright.kernels.dense.norm.partials import clear, empty_affine, merge_sums
from tilewright.kernels.shared.rows import RowTile, gpu_row_tile
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv, index_type, power_of_two
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

# Each step adds to a running sum in float32, and a long one loses digits.
_MOST_STEPS = 32
_CPU_COLUMNS = 256
# So many vectors of a row stay in a CPU's registers, and so many such pieces still pay.
_VECTORS_IN_A_PIECE, _MOST_PIECES_IN_REGISTERS = 4, 8
_LONGEST_HELD_CPU_ROW = 16384
# Each piece is compiled apart.
_MOST_PIECES = 5


class Place(NamedTuple):
    rows: Any
    columns: Any
    mask: Any


@triton.jit
def _place(rows, columns, count, length):
    return Place(rows, columns, (rows < count)[:, None] & (columns < length)[None, :])


@triton.jit
def _load(ptr, stride, place, dtype: tl.constexpr):
    return tl.load(ptr + place.rows[:, None] * stride + place.columns[None, :], place.mask, 0).to(dtype)


@triton.jit
def _store(ptr, stride, place, value):
    tl.store(ptr + place.rows[:, None] * stride + place.columns[None, :], value, place.mask)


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
            x = tl.where(place.mask, x, 0)
        total = tl.sum(x, 1)
    return total, tl.sum(x * x, 1)


@triton.jit
def _store_results(x, statistics, y_ptr, sum_ptr, weight_ptr, bias_ptr, length, place, CENTERED: tl.constexpr):
    columns = place.columns
    y = _weighted(standardized(x, statistics, CENTERED), weight_ptr, columns, length)
    if bias_ptr is not None:
        y += tl.load(bias_ptr + columns, columns < length, 0).to(x.dtype)[None, :]
    if sum_ptr is not None:
        _store(sum_ptr, length, place, x)
    _store(y_ptr, length, place, y)


@triton.jit(do_not_specialize=["count"])
def row_norm_forward_kernel(
    x_ptr, residual_ptr, weight_ptr, bias_ptr, y_ptr, sum_ptr, statistics_ptr,
    count, length, x_stride, residual_stride, eps: tl.float64, CENTERED: tl.constexpr, RAGGED: tl.constexpr,
    STREAMED: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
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
        statistics = statistics_of(pivot, total.to(dtype), squares.to(dtype), length, eps)
        for start in range(0, tl.cast(length, INDEX), BLOCK_COLUMNS):
            place = _place(rows, start + offs, count, length)
            x = _load_input(x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, place, dtype)
            _store_results(x, statistics, y_ptr, sum_ptr, weight_ptr, bias_ptr, length, place, CENTERED)
    else:
        place = _place(rows, offs, count, length)
        x = _load_input(x_ptr, x_stride, residual_ptr, residual_stride, sum_ptr, place, dtype)
        if CENTERED:
            pivot = average(tl.sum(x, 1), length)
        total, squares = _moments(x, pivot, place, CENTERED, RAGGED)
        statistics = statistics_of(pivot, total, squares, length, eps)
        _store_results(x, statistics, y_ptr, sum_ptr, weight_ptr, bias_ptr, length, place, CENTERED)
    store_statistics(statistics_ptr, count, rows, rows < count, statistics, CENTERED)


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
def row_norm_backward_kernel(
    grad_ptr, sum_grad_ptr, x_ptr, weight_ptr, statistics_ptr, dx_ptr, partials,
    count, length, grad_stride, sum_grad_stride, x_stride, steps, CENTERED: tl.constexpr,
    PIECES: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each program writes a row of the `partials`. It holds `steps` blocks of rows in turn, or streams one."""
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
            dx = input_gradient(weighted, unit, mean, overlap, statistics.scale, CENTERED)
            _store_input_gradient(dx, dx_ptr, sum_grad_ptr, sum_grad_stride, length, place)
            _store_column_sums(partials.products, grad * unit, program, start + offs, length)
            _store_column_sums(partials.grads, grad, program, start + offs, length)
    else:
        dweights, dbiases = (), ()
        for _ in tl.static_range(PIECES):
            dweights += (tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], dtype),)
            dbiases += (tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], dtype),)
        first = program * steps * BLOCK_ROWS
        for start in range(first, tl.minimum(first + steps * BLOCK_ROWS, count), BLOCK_ROWS):
            rows = start + tl.arange(0, BLOCK_ROWS).to(INDEX)
            statistics = load_statistics(statistics_ptr, count, rows, rows < count, CENTERED)
            total, products = tl.zeros([BLOCK_ROWS], dtype), tl.zeros([BLOCK_ROWS], dtype)
            held, new_dweights, new_dbiases = (), (), ()
            for piece in tl.static_range(PIECES):
                place = _place(rows, piece * BLOCK_COLUMNS + offs, count, length)
                grad = _load(grad_ptr, grad_stride, place, dtype)
                unit = standardized(_load(x_ptr, x_stride, place, dtype), statistics, CENTERED)
                weighted = _weighted(grad, weight_ptr, place.columns, length)
                total, products = total + tl.sum(weighted, 1), products + tl.sum(weighted * unit, 1)
                held += ((weighted, unit),)
                new_dweights += (dweights[piece] + grad * unit,)
                new_dbiases += (dbiases[piece] + grad,)
            dweights, dbiases = new_dweights, new_dbiases
            mean, overlap = average(total, length), average(products, length)
            for piece in tl.static_range(PIECES):
                place = _place(rows, piece * BLOCK_COLUMNS + offs, count, length)
                weighted, unit = held[piece]
                dx = input_gradient(weighted, unit, mean, overlap, statistics.scale, CENTERED)
                _store_input_gradient(dx, dx_ptr, sum_grad_ptr, sum_grad_stride, length, place)
        for piece in tl.static_range(PIECES):
            _store_column_sums(partials.products, dweights[piece], program, piece * BLOCK_COLUMNS + offs, length)
            _store_column_sums(partials.grads, dbiases[piece], program, piece * BLOCK_COLUMNS + offs, length)


class BackwardTile(NamedTuple):
    """A whole row is held as `pieces` tiles side by side. With no pieces it is streamed."""

    rows: int
    columns: int
    warps: int
    pieces: int = 1


def _cpu_columns(length: int) -> int:
    """A partly masked tile is copied, and costs as much as a full one. Half a tile leaves less to mask."""
    half = _CPU_COLUMNS // 2
    return half if length <= _MOST_PIECES * half and cdiv(length, half) % 2 else _CPU_COLUMNS


@TileChoice
def norm_tile(target: Target, length: int, is_double: bool) -> RowTile:
    if not target.is_cpu:
        largest, per_thread = (2048, 4) if is_double else (8192, 16)
        return gpu_row_tile(target, length, 1, False, largest, per_thread)
    if _CPU_COLUMNS // 2 < length < 3 * _CPU_COLUMNS and length % (_CPU_COLUMNS // 2):
        return RowTile(8, 64, 1)
    if length <= _CPU_COLUMNS:
        columns = power_of_two(length, 2)
        return RowTile(min(2048 // columns, 256), columns, 1)
    return RowTile(1, _cpu_columns(length), 1)


@TileChoice
def norm_backward_tile(target: Target, length: int, is_double: bool) -> BackwardTile:
    """A streaming tile leaves a row of partial sums for each parameter, so it must have several rows itself."""
    if not target.is_cpu:
        largest, per_thread = (2048, 4) if is_double else (8192, 8)
        if length > largest:
            return BackwardTile(8, 64 * per_thread, 8, pieces=0)
        return BackwardTile(*gpu_row_tile(target, length, 1, False, largest, per_thread))
    piece = power_of_two(length, 2, _VECTORS_IN_A_PIECE * target.lanes)
    is_short = length < _CPU_COLUMNS or length % (_CPU_COLUMNS // 2)
    if target.lanes <= piece and is_short and length <= _MOST_PIECES_IN_REGISTERS * piece:
        return BackwardTile(1, piece, 1, pieces=cdiv(length, piece))
    if length <= _CPU_COLUMNS:
        columns = power_of_two(length, 2)
        return BackwardTile(512 // columns, columns, 1)
    if length > _LONGEST_HELD_CPU_ROW:
        return BackwardTile(8, 1024, 1, pieces=0)
    columns = power_of_two(cdiv(length, _MOST_PIECES), _cpu_columns(length))
    return BackwardTile(1, columns, 1, pieces=cdiv(length, columns))


def backward_steps(target: Target, tiles: int) -> int:
    """How many tiles of whole rows a program takes. More leave fewer partial sums, and fewer programs."""
    if target.is_cpu:
        return min(max(tiles // 16, 8), _MOST_STEPS)
    return min(cdiv(tiles, 4 * target.processors), _MOST_STEPS)


@planned
def row_norm_forward(
    plan: Plan, x: Spec, residual: Spec | None, weight: Spec | None, bias: Spec | None,
    dims: int, eps: float, centered: bool, dtype: torch.dtype,
) -> Iterator[tuple[Spec, Spec, Spec]]:  # fmt: skip
    """The norm over the last `dims` dimensions, the sum with the residual or an empty tensor, and the statistics."""
    count, length = prod(x.shape[:-dims]), prod(x.shape[-dims:])
    y, statistics = plan.empty(x.shape, dtype), plan.empty((3 if centered else 1, count), accumulator_dtype(dtype))
    if residual is None:
        summed = plan.empty((0,), x.dtype)
    else:
        summed = plan.empty(x.shape, torch.promote_types(x.dtype, residual.dtype))
    yield y, summed, statistics
    if not x.numel():
        plan.fill(statistics, 0)
        return
    (x_rows, x_stride), (residual, residual_stride) = _as_rows(plan, x, length), _as_rows(plan, residual, length)
    weight, bias = (None if each is None else plan.contiguous(each) for each in (weight, bias))
    tile = norm_tile(plan.target, length, dtype == torch.float64)
    plan.launch(
        row_norm_forward_kernel, (cdiv(count, tile.rows),),
        x_ptr=x_rows, residual_ptr=residual, weight_ptr=weight, bias_ptr=bias,
        y_ptr=y, sum_ptr=None if residual is None else summed, statistics_ptr=statistics,
        count=count, length=length, x_stride=x_stride, residual_stride=residual_stride, eps=eps,
        CENTERED=centered, RAGGED=centered and length % tile.columns != 0, STREAMED=length > tile.columns,
        INDEX=index_type(x_rows, residual), **tile.options(),
    )  # fmt: skip


@planned
def row_norm_backward(
    plan: Plan, grad: Spec, sum_grad: Spec | None, x: Spec, weight: Spec | None, statistics: Spec,
    dims: int, *dtypes: torch.dtype | None,
) -> Iterator[tuple[Spec | None, ...]]:  # fmt: skip
    """`x` is what was normalised, and `sum_grad` is added to its gradient. `dtypes` are those of `empty_affine`."""
    dx, affine = plan.empty(x.shape, x.dtype), empty_affine(plan, x.shape[-dims:], *dtypes)
    yield dx, *affine
    if not x.numel():
        clear(plan, affine)
        return
    (planes, count), length = statistics.shape, prod(x.shape[-dims:])
    (grad_rows, grad_stride), (x_rows, x_stride) = _as_rows(plan, grad, length), _as_rows(plan, x, length)
    sum_grad, sum_grad_stride = _as_rows(plan, sum_grad, length)
    tile = norm_backward_tile(plan.target, length, x.dtype == torch.float64)
    steps = backward_steps(plan.target, cdiv(count, tile.rows)) if tile.pieces else 1
    programs = cdiv(count, tile.rows * steps)
    partials = empty_affine(plan, (programs, length), *(dtype and statistics.dtype for dtype in dtypes))
    plan.launch(
        row_norm_backward_kernel, (programs,),
        grad_ptr=grad_rows, sum_grad_ptr=sum_grad, x_ptr=x_rows, statistics_ptr=plan.contiguous(statistics),
        weight_ptr=None if weight is None else plan.contiguous(weight), dx_ptr=dx, partials=partials,
        count=count, length=length, grad_stride=grad_stride, sum_grad_stride=sum_grad_stride, x_stride=x_stride,
        steps=steps, CENTERED=planes > 1, PIECES=tile.pieces, INDEX=index_type(grad_rows, sum_grad, x_rows),
        BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns, num_warps=tile.warps,
    )  # fmt: skip
    merge_sums(plan, partials, affine)


def _as_rows(plan: Plan, x: Spec | None, length: int) -> tuple[Spec | None, int]:
    """A tensor whose rows are contiguous and evenly spaced, and that spacing. It is a copy only if it must be."""
    if x is None:
        return None, 0
    x = plan.reshape(x, (-1, length))
    return (x, x.stride(0)) if x.stride(1) == 1 else (plan.contiguous(x), length)
