"""Elementwise functions of the stored entries. Repeats are summed first, and absent entries stay absent."""

from __future__ import annotations

import numbers

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.ops.sparse.entries_formats import INT32_MAX, is_coo, map_values
from tilewright.ops.sparse.formats import Sparse, put_together, take_apart
from tilewright.ops.sparse.pattern import trusted_pattern
from tilewright.ops.sparse.pattern_indices import INDEX_DTYPES


def sin(input: Sparse) -> Sparse:
    return map_values("sin", input, torch.sin)


def tan(input: Sparse) -> Sparse:
    return map_values("tan", input, torch.tan)


def asin(input: Sparse) -> Sparse:
    return map_values("asin", input, torch.asin)


def atan(input: Sparse) -> Sparse:
    return map_values("atan", input, torch.atan)


def sinh(input: Sparse) -> Sparse:
    return map_values("sinh", input, torch.sinh)


def tanh(input: Sparse) -> Sparse:
    return map_values("tanh", input, torch.tanh)


def asinh(input: Sparse) -> Sparse:
    return map_values("asinh", input, torch.asinh)


def atanh(input: Sparse) -> Sparse:
    return map_values("atanh", input, torch.atanh)


def sqrt(input: Sparse) -> Sparse:
    return map_values("sqrt", input, torch.sqrt)


def square(input: Sparse) -> Sparse:
    return map_values("square", input, torch.square)


def log1p(input: Sparse) -> Sparse:
    return map_values("log1p", input, torch.log1p)


def expm1(input: Sparse) -> Sparse:
    return map_values("expm1", input, torch.expm1)


def abs(input: Sparse) -> Sparse:
    return map_values("abs", input, torch.abs)


def neg(input: Sparse) -> Sparse:
    return map_values("neg", input, torch.neg)


def deg2rad(input: Sparse) -> Sparse:
    return map_values("deg2rad", input, torch.deg2rad)


def rad2deg(input: Sparse) -> Sparse:
    return map_values("rad2deg", input, torch.rad2deg)


def isnan(input: Sparse) -> Sparse:
    return map_values("isnan", input, torch.isnan)


def relu(input: Sparse) -> Sparse:
    return map_values("relu", input, torch.relu)


def relu6(input: Sparse) -> Sparse:
    return map_values("relu6", input, F.relu6)


def leaky_relu(input: Sparse, negative_slope: float = 0.01) -> Sparse:
    return map_values("leaky_relu", input, lambda values: F.leaky_relu(values, negative_slope))


def pow(input: Sparse, exponent: float | Tensor) -> Sparse:
    """Absent entries stay absent, also for an exponent of 0 or less."""
    if not (exponent.dim() == 0 if isinstance(exponent, Tensor) else isinstance(exponent, numbers.Number)):
        raise TypeError("pow: exponent must be a number or a tensor of no dimensions")
    return map_values("pow", input, lambda values: torch.pow(values, exponent))


def coalesce(input: Sparse) -> Sparse:
    """Sort the entries and sum those that share a position."""
    return map_values("coalesce", input, lambda values: values)


def cast(
    input: Sparse, index_dtype: torch.dtype | str | None = None, value_dtype: torch.dtype | str | None = None
) -> Sparse:
    """Change the dtype of the indices, the values or both. A dtype may be given by name."""
    index_type, value_type = _dtype("index_dtype", index_dtype), _dtype("value_dtype", value_dtype)
    if index_type is not None and index_type not in INDEX_DTYPES:
        raise TypeError(f"cast: index_dtype must be int32 or int64, not {index_type}. For the values, use value_dtype=")
    if is_coo(input) and index_type == torch.int32:
        raise ValueError("cast: torch keeps the indices of a COO tensor in int64. Only CSR indices can be int32")
    if is_coo(input) or index_type is None:
        return map_values("cast", input, lambda values: values.to(value_type or values.dtype))
    pattern, values = take_apart("cast", "input", input)
    if index_type == torch.int32 and max(pattern.nnz, *pattern.shape) > INT32_MAX:
        raise ValueError(f"cast: int32 cannot index {pattern.nnz} entries in the shape {pattern.shape}")
    pattern = trusted_pattern(pattern.crow_indices.to(index_type), pattern.col_indices.to(index_type), pattern.shape)
    return put_together(pattern, values.to(value_type or values.dtype), input)


def _dtype(name: str, given: torch.dtype | str | None) -> torch.dtype | None:
    dtype = getattr(torch, given, given) if isinstance(given, str) else given
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    raise TypeError(f"cast: {name} must be a torch dtype or the name of one, not {given!r}")
