"""Functions that move the entries of a sparse tensor and leave their values alone."""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.sparse.entries import Entries, merged, unravel, with_sparse_dims
from tilewright.ops.sparse.entries_formats import join, split
from tilewright.ops.sparse.formats import Sparse, is_pair
from tilewright.ops.sparse.pattern import Pattern


def transpose(input: Sparse, dim0: int | Sequence[int], dim1: int | None = None) -> Sparse:
    """`transpose(x, 0, 1)` swaps two dimensions, and `transpose(x, [2, 0, 1])` permutes them all. CSR stays CSR."""
    entries = split("transpose", "input", input)
    count = len(entries.shape)
    if dim1 is None:
        order = distinct_dims("transpose", dim0, count)
        if len(order) != count:
            raise RuntimeError(f"transpose: expected two dimensions, or a permutation of all {count}, but got {dim0}")
    else:
        (first,), (second,) = distinct_dims("transpose", dim0, count), distinct_dims("transpose", dim1, count)
        order = list(range(count))
        order[first], order[second] = second, first
    # A dense dimension that moves ahead of a sparse one becomes sparse.
    sparse = next(n for n in range(entries.sparse_dim, count + 1) if all(dim < n for dim in order[:n]))
    indices, values, shape = with_sparse_dims(entries, sparse)
    values = values.permute(0, *(dim - sparse + 1 for dim in order[sparse:]))
    return join(merged(indices[order[:sparse]], values, [shape[dim] for dim in order]), input)


def reshape(input: Sparse, shape: Sequence[int]) -> Sparse:
    """As `torch.reshape`, so one size may be -1."""
    entries = split("reshape", "input", input)
    sizes = tuple(
        torch.empty(entries.shape, dtype=torch.bool, device="meta").reshape(_integers("reshape", shape)).shape
    )
    sparse = _sparse_dims_after_reshape(entries, sizes)
    if sparse is None:
        entries, sparse = with_sparse_dims(entries, len(entries.shape)), len(sizes)
    values = entries.values.reshape(len(entries.values), *sizes[sparse:])
    return join(Entries(unravel(entries.keys, sizes[:sparse]), values, sizes), input)


def _sparse_dims_after_reshape(entries: Entries, sizes: tuple[int, ...]) -> int | None:
    """How many of the new sizes make up the old sparse ones, if the dense blocks stay whole."""
    dense = entries.shape[entries.sparse_dim :]
    if len(dense) <= len(sizes) and sizes[len(sizes) - len(dense) :] == dense:
        return len(sizes) - len(dense)
    return next((n for n in range(1, len(sizes) + 1) if math.prod(sizes[n:]) == math.prod(dense)), None)


def slice(input: Sparse, axes: Sequence[int], starts: Sequence[int], ends: Sequence[int]) -> Sparse:
    """Keep `start:end` along each of `axes`. As in Python, a negative bound counts from the end, and bounds clamp."""
    indices, values, shape = split("slice", "input", input)
    dims, lows, highs = distinct_dims("slice", axes, len(shape)), _integers("slice", starts), _integers("slice", ends)
    if not len(dims) == len(lows) == len(highs):
        raise ValueError(f"slice: got {len(dims)} axes, {len(lows)} starts and {len(highs)} ends")
    sizes, indices = list(shape), indices.clone()
    inside = indices.new_ones(len(values), dtype=torch.bool)
    for dim, low, high in zip(dims, lows, highs, strict=True):
        start, end, _ = builtins.slice(low, high).indices(shape[dim])
        sizes[dim] = max(end - start, 0)
        if dim < len(indices):
            indices[dim] -= start
            inside &= (indices[dim] >= 0) & (indices[dim] < sizes[dim])
        else:
            values = values.narrow(dim - len(indices) + 1, start, sizes[dim])
    return join(Entries(indices[:, inside], values[inside], tuple(sizes)), input)


def is_same_shape(input: Sparse | Pattern, other: Sparse | Pattern) -> bool:
    """Either may be dense or sparse."""
    return _shape_of(input) == _shape_of(other)


def _shape_of(operand: Any) -> tuple[int, ...]:
    holder = operand[0] if is_pair(operand) else operand
    if not isinstance(holder, Tensor | Pattern):
        raise TypeError(f"is_same_shape: expected a tensor, not {type(operand).__name__}")
    return tuple(holder.shape)


def distinct_dims(function: str, dims: int | Sequence[int], count: int) -> list[int]:
    """One dimension or several of a tensor that has `count`, none of them negative."""
    given = _integers(function, dims)
    for dim in given:
        if not -count <= dim < count:
            raise IndexError(f"{function}: dimension {dim} is out of range for a tensor of {count} dimensions")
    found = [dim % count for dim in given]
    if len(set(found)) < len(found):
        raise RuntimeError(f"{function}: a dimension appears twice in {given}")
    return found


def _integers(function: str, given: Any) -> list[int]:
    listed = given.tolist() if isinstance(given, Tensor) else given
    try:
        return [operator.index(each) for each in (listed if isinstance(listed, Iterable) else [listed])]
    except TypeError:
        raise TypeError(f"{function}: expected integers, but got {given!r}") from None
