"""Elementwise functions of the stored entries. Repeats are summed first, and absent entries stay absent."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.ops.sparse.entries_formats import INT32_MAX, is_coo, map_values
from tilewright.ops.sparse.formats import Sparse, put_together, take_apart
from tilewright.ops.sparse.pattern import trusted_pattern
from tilewright.ops.sparse.pattern_indices import INDEX_DTYPES


class _Elementwise(Protocol):
    def __call__(self, input: Sparse) -> Sparse: ...


def _on_entries(formula: Callable[..., Tensor]) -> _Elementwise:
    """The sparse form of a function of torch, under the same name."""
    name = formula.__name__

    def function(input: Sparse) -> Sparse:
        return map_values(name, input, formula)

    function.__name__ = function.__qualname__ = name
    # torch.compile limits the graphs of each code object, so these functions must not share one.
    function.__code__ = function.__code__.replace(co_name=name)
    return function


sin = _on_entries(torch.sin)
tan = _on_entries(torch.tan)
asin = _on_entries(torch.asin)
atan = _on_entries(torch.atan)
sinh = _on_entries(torch.sinh)
tanh = _on_entries(torch.tanh)
asinh = _on_entries(torch.asinh)
atanh = _on_entries(torch.atanh)
sqrt = _on_entries(torch.sqrt)
square = _on_entries(torch.square)
log1p = _on_entries(torch.log1p)
expm1 = _on_entries(torch.expm1)
abs = _on_entries(torch.abs)
neg = _on_entries(torch.neg)
deg2rad = _on_entries(torch.deg2rad)
rad2deg = _on_entries(torch.rad2deg)
isnan = _on_entries(torch.isnan)
relu = _on_entries(torch.relu)
relu6 = _on_entries(F.relu6)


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
