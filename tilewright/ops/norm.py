"""Layer norm and RMS norm, each with an optional residual added first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, overload

import torch
from torch import Tensor

from tilewright.kernels.dense.norm.rows import row_norm_backward, row_norm_forward
from tilewright.kernels.shared.layout import memory_format, prefers_channels_last
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.checks import NARROW_DTYPES, as_float, autocast_dtype, check_beside, check_floats, is_integer
from tilewright.ops.library import define
from tilewright.ops.norm_curvature import Shapes, differentiate_backward

# Autocast widens norms on a GPU, and leaves them alone on a CPU. Older versions have no rule for `rms_norm`.
_WIDENED = tuple(
    name
    for name in ("layer_norm", "rms_norm", "group_norm")
    if getattr(torch.ops.aten, name).default.has_kernel_for_dispatch_key(torch.DispatchKey.AutocastCUDA)
)


@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: None = None,
) -> Tensor: ...
@overload
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor,
) -> tuple[Tensor, Tensor]: ...
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Like `torch.nn.functional.layer_norm`. With `residual`, returns the norm of `input + residual`, and that sum."""
    normed, summed = _normalize("layer_norm", input, residual, normalized_shape, weight, bias, eps)
    return normed if residual is None else (normed, summed)


@overload
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: None = None,
) -> Tensor: ...
@overload
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor,
) -> tuple[Tensor, Tensor]: ...
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Like `torch.nn.functional.rms_norm`. With `residual`, returns the norm of `input + residual`, and that sum."""
    normed, summed = _normalize("rms_norm", input, residual, normalized_shape, weight, None, eps)
    # On a CPU, torch's result keeps a channels-last format.
    if input.dim() > 3 and input.is_cpu:
        normed = normed.contiguous(memory_format=memory_format(prefers_channels_last(input), input.dim()))
    return normed if residual is None else (normed, summed)


def _normalize(
    function: str,
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: Sequence[int],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
) -> tuple[Tensor, Tensor]:
    check_floats(function, input=input)
    dtype, centered = input.dtype, function == "layer_norm"
    if residual is not None:
        check_beside(function, "residual", residual, "input", input)
        input, residual = _addends(input, residual)
        dtype = torch.promote_types(input.dtype, residual.dtype)
    dtype = result_dtype(function, input, dtype, weight, bias)
    _check_shapes(function, input, normalized_shape, weight, bias)
    if eps is None and not centered:
        eps = torch.finfo(accumulator_dtype(dtype)).eps
    dims = len(normalized_shape)
    normed, summed, _ = row_norm(input, residual, weight, bias, dims, as_float(function, "eps", eps), centered, dtype)
    return normed, summed


def _addends(input: Tensor, residual: Tensor) -> Sequence[Tensor]:
    if input.dim() == residual.dim() and input.shape == residual.shape:
        return input, residual
    # In a sum, a tensor of no dimensions takes the other's dtype.
    if not residual.dim():
        residual = residual.to(input.dtype)
    elif not input.dim():
        input = input.to(residual.dtype)
    return torch.broadcast_tensors(input, residual)


def _check_shapes(function: str, input: Tensor, given: Any, weight: Tensor | None, bias: Tensor | None) -> None:
    if not isinstance(given, (tuple, list)) or not all(map(is_integer, given)):
        raise TypeError(f"{function}: normalized_shape must be a tuple of ints, but got {given!r}")
    if not (shape := tuple(given)):
        raise RuntimeError(f"{function}: normalized_shape must have at least one dimension")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != shape:
            raise RuntimeError(
                f"{function}: {name} must have normalized_shape, {list(shape)}, but has shape {list(parameter.shape)}"
            )
    if input.shape[-len(shape) :] != shape:
        error = ValueError if function == "rms_norm" and input.dim() < len(shape) else RuntimeError
        raise error(f"{function}: the input's shape, {list(input.shape)}, must end in normalized_shape, {list(shape)}")


def result_dtype(
    function: str, input: Tensor, dtype: torch.dtype, weight: Tensor | None, bias: Tensor | None
) -> torch.dtype:
    """Check the parameters against `dtype`, that of the values to normalise. The kernels widen as they load."""
    widened = input.is_cuda and function in _WIDENED and autocast_dtype(input) is not None
    if widened and dtype in NARROW_DTYPES:
        dtype = torch.float32
    dtypes = []
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None:
            check_beside(function, name, parameter, "input", input)
            dtypes.append(torch.float32 if widened and parameter.dtype in NARROW_DTYPES else parameter.dtype)
    # torch's `rms_norm` takes a weight of any dtype.
    if dtypes and function != "rms_norm":
        if dtypes[0] != dtypes[-1]:
            raise RuntimeError(f"{function}: weight and bias must have the same dtype, not {dtypes[0]} and {dtypes[1]}")
        if dtypes[0] != dtype and not (dtype in NARROW_DTYPES and dtypes[0] == torch.float32):
            raise RuntimeError(
                f"{function}: weight and bias must have the input's dtype, or float32 for a 16-bit input, "
                f"but they are {dtypes[0]} and the input is {dtype}"
            )
    return dtype


def _save(ctx: Any, results: tuple[Tensor, Tensor, Tensor], *args: Any) -> None:
    (_, summed, statistics), (x, residual, weight, bias, dims, *_) = results, args
    ctx.mark_non_differentiable(statistics)
    ctx.save_for_backward(x if residual is None else summed, weight, statistics)
    ctx.dims, ctx.has_residual, ctx.bias_dtype = dims, residual is not None, None if bias is None else bias.dtype


def _backward(ctx: Any, grad: Tensor | None, sum_grad: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad
    dx, dweight, dbias = sum_grad if ctx.has_residual else None, None, None
    if grad is not None:
        x, weight, statistics = ctx.saved_tensors
        dtypes = weight.dtype if wanted[2] else None, ctx.bias_dtype if wanted[3] else None
        dx, dweight, dbias = row_norm_gradients(grad, dx, x, weight, statistics, ctx.dims, *dtypes)
    return tuple(each if needed else None for each, needed in zip((dx, dx, dweight, dbias), wanted, strict=False))


def _save_backward(ctx: Any, results: Any, grad: Tensor, sum_grad: Tensor | None, *args: Any) -> None:
    ctx.save_for_backward(grad, *args[:3])
    ctx.dims = args[3]


def _double_backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    grad, x, weight, statistics = ctx.saved_tensors
    rows, length = statistics.shape[1], x.shape[-ctx.dims :].numel()
    scale, pivot, shift = statistics if len(statistics) > 1 else (statistics, None, None)
    shapes = Shapes((rows, length), (length,), (rows, 1))
    dgrad, dx, dweight = differentiate_backward(shapes, incoming, grad, x, weight, (pivot, shift, scale))
    return dgrad, incoming[0] if ctx.needs_input_grad[1] else None, dx, dweight


row_norm = define(
    "row_norm(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, int dims, float eps, bool centered, "
    "ScalarType dtype) -> (Tensor, Tensor, Tensor)",
    run=row_norm_forward,
    save=_save,
    backward=_backward,
)
row_norm_gradients: Any = define(
    "row_norm_backward(Tensor grad, Tensor? sum_grad, Tensor x, Tensor? weight, Tensor statistics, int dims, "
    "ScalarType? weight_dtype, ScalarType? bias_dtype) -> (Tensor, Tensor?, Tensor?)",
    run=row_norm_backward,
    save=_save_backward,
    backward=_double_backward,
)
