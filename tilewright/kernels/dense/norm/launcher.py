"""Launch layer and RMS norm over the last `dims` dimensions. Results are contiguous, and one not wanted is empty."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tilewright.kernels.dense.norm import kernels, tiles
from tilewright.kernels.shared.sizes import accumulator_dtype, cdiv, index_type
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.launch import launch
from tilewright.runtime.pages import in_huge_pages


def forward_results(
    x: Tensor, residual: Tensor | None, dims: int, centered: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    """Room for the norm, the sum with the residual, and each row's statistics."""
    shape = x.shape
    if residual is None:
        summed = x.new_empty(0)
    else:
        summed = in_huge_pages(x.new_empty(shape, dtype=torch.promote_types(x.dtype, residual.dtype)))
    statistics = x.new_empty((3 if centered else 1, math.prod(shape[:-dims])), dtype=accumulator_dtype(dtype))
    return in_huge_pages(x.new_empty(shape, dtype=dtype)), summed, statistics


def row_norm(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    dims: int,
    eps: float,
    centered: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    y, summed, statistics = forward_results(x, residual, dims, centered, dtype)
    if not (size := x.numel()):
        return y, summed, statistics.zero_()
    count = statistics.shape[1]
    length = size // count
    x, x_stride = _as_rows(x, length)
    residual, residual_stride = (None, 0) if residual is None else _as_rows(residual, length)
    tile = tiles.norm_tile(target_of(x), length, dtype == torch.float64)
    launch(
        kernels.row_norm_forward,
        (cdiv(count, tile.rows),),
        x,
        residual,
        packed(weight),
        packed(bias),
        y,
        None if residual is None else summed,
        statistics,
        count,
        length,
        x_stride,
        residual_stride,
        eps,
        centered,
        centered and length % tile.columns != 0,
        length > tile.columns,
        tile.rows,
        tile.columns,
        index_type(x, residual),
        num_warps=tile.warps,
    )
    return y, summed, statistics


def affine_gradient(x: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None) -> Tensor:
    """Room for the gradient of a weight or bias, which is not wanted if it has no dtype."""
    return x.new_empty(0) if dtype is None else in_huge_pages(x.new_empty(shape, dtype=dtype))


def backward_results(
    x: Tensor, dims: int, weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None
) -> tuple[Tensor, Tensor, Tensor]:
    shape = x.shape[-dims:]
    return (
        in_huge_pages(x.new_empty(x.shape)),
        affine_gradient(x, shape, weight_dtype),
        affine_gradient(x, shape, bias_dtype),
    )


def row_norm_backward(
    grad: Tensor,
    sum_grad: Tensor | None,
    x: Tensor,
    weight: Tensor | None,
    statistics: Tensor,
    dims: int,
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`x` is what was normalised. `sum_grad` is added to its gradient."""
    dx, dweight, dbias = backward_results(x, dims, weight_dtype, bias_dtype)
    if not (size := x.numel()):
        return dx, dweight.zero_(), dbias.zero_()
    planes, count = statistics.shape
    length, target = size // count, target_of(x)
    grad, grad_stride = _as_rows(grad, length)
    sum_grad, sum_grad_stride = (None, 0) if sum_grad is None else _as_rows(sum_grad, length)
    x, x_stride = _as_rows(x, length)
    tile = tiles.norm_backward_tile(target, length, x.dtype == torch.float64)
    steps = tiles.backward_steps(target, cdiv(count, tile.rows)) if tile.pieces else 1
    programs = cdiv(count, tile.rows * steps)
    weight_parts = None if weight_dtype is None else statistics.new_empty((programs, length))
    bias_parts = None if bias_dtype is None else statistics.new_empty((programs, length))
    launch(
        kernels.row_norm_backward,
        (programs,),
        grad,
        sum_grad,
        x,
        packed(weight),
        statistics.contiguous(),
        dx,
        weight_parts,
        bias_parts,
        count,
        length,
        grad_stride,
        sum_grad_stride,
        x_stride,
        steps,
        planes > 1,
        tile.pieces,
        tile.rows,
        tile.columns,
        index_type(grad, sum_grad, x),
        num_warps=tile.warps,
    )
    sum_parts(weight_parts, bias_parts, dweight, dbias)
    return dx, dweight, dbias


def sum_parts(weight_parts: Tensor | None, bias_parts: Tensor | None, dweight: Tensor, dbias: Tensor) -> None:
    """Sum the rows of each matrix that is given into its parameter's gradient."""
    if (given := bias_parts if weight_parts is None else weight_parts) is None:
        return
    parts, length = given.shape
    tile = tiles.parts_tile(target_of(given))
    launch(
        kernels.sum_affine_parts,
        (cdiv(length, tile.columns),),
        weight_parts,
        bias_parts,
        None if weight_parts is None else dweight,
        None if bias_parts is None else dbias,
        parts,
        length,
        tile.rows,
        tile.columns,
        index_type(given),
        num_warps=tile.warps,
    )


def packed(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.contiguous()


def _as_rows(x: Tensor, length: int) -> tuple[Tensor, int]:
    """A tensor whose rows are contiguous and evenly spaced, and that spacing. It is a copy only if it must be."""
    if x.is_contiguous():
        return x, length
    x = x.reshape(-1, length)
    return (x, x.stride(0)) if x.stride(1) == 1 else (x.contiguous(), length)
