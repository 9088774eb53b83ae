"""A sparse tensor as a sorted list of entries, and differentiable steps on such lists.

A `Pattern` has an offset for every row and one number for every entry. A list takes no memory for empty rows, and its
values may have dimensions, so it also serves COO tensors that are hybrid or have billions of rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Entries(NamedTuple):
    """`indices` is int64 (sparse dimensions, nnz), sorted and without repeats. `values` is (nnz, *dense sizes)."""

    indices: Tensor
    values: Tensor
    shape: tuple[int, ...]

    @property
    def sparse_dim(self) -> int:
        return self.indices.shape[0]

    @property
    def keys(self) -> Tensor:
        return ravel(self.indices, self.shape)


def ravel(indices: Tensor, shape: Sequence[int]) -> Tensor:
    """The row-major position of each column of `indices` among the leading sizes of `shape`."""
    keys = indices.new_zeros(indices.shape[1])
    for index, size in zip(indices, shape, strict=False):
        keys = torch.add(index, keys, alpha=size)
    return keys


def unravel(keys: Tensor, sizes: Sequence[int]) -> Tensor:
    indices = keys.new_empty(len(sizes), len(keys))
    for dim in reversed(range(len(sizes))):
        size = max(sizes[dim], 1)
        indices[dim], keys = keys % size, keys // size
    return indices


def merged(indices: Tensor, values: Tensor, shape: Sequence[int]) -> Entries:
    """Sort entries that come in any order, and sum those that share a position."""
    keys = ravel(indices, shape)
    if bool((keys[1:] > keys[:-1]).all()):
        return Entries(indices, values, tuple(shape))
    keys, order = keys.sort(stable=True)
    counts = keys.unique_consecutive(return_counts=True)[1]
    values = values.index_select(0, order)
    if len(counts) < len(keys):
        values, order = _SumRuns.apply(values, counts), order[counts.cumsum(0) - 1]
    return Entries(indices[:, order], values, tuple(shape))


def find(keys: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Where each of `wanted` would lie in the sorted `keys`, and whether it is there."""
    places = torch.searchsorted(keys, wanted)
    return places, torch.cat((keys, keys.new_full((1,), -1)))[places] == wanted


def values_at_keys(keys: Tensor, values: Tensor, wanted: Tensor) -> Tensor:
    """The value of each of `wanted` among the sorted `keys`, or 0 if it is not there."""
    places, found = find(keys, wanted)
    padded = torch.cat((values, values.new_zeros(1, *values.shape[1:])))
    return padded.index_select(0, torch.where(found, places, len(values)))


def with_sparse_dims(entries: Entries, count: int) -> Entries:
    """Turn leading dense dimensions into sparse ones, until there are at least `count`."""
    indices, values, shape = entries
    sizes = shape[len(indices) : count]
    if not sizes:
        return entries
    nnz, each = len(values), math.prod(sizes)
    inner = unravel(torch.arange(each, device=indices.device), sizes).repeat(1, nnz)
    indices = torch.cat((indices.repeat_interleave(each, 1), inner))
    return Entries(indices, values.reshape(nnz * each, *shape[count:]), shape)


def sample(source: Tensor | Entries, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    """What `source` holds at these indices of `shape`. A dense source broadcasts to that shape."""
    if isinstance(source, Tensor):
        return _sample_dense(source, indices, shape)
    if source.sparse_dim > len(indices):
        nnz = indices.shape[1]
        blocks = Entries(indices, indices.new_zeros(()).expand(nnz, *shape[len(indices) :]), shape)
        values = sample(source, with_sparse_dims(blocks, source.sparse_dim).indices, shape)
        return values.reshape(blocks.values.shape)
    source = with_sparse_dims(source, len(indices))
    if torch.equal(source.indices, indices):
        return source.values
    return values_at_keys(source.keys, source.values, ravel(indices, shape))


def _sample_dense(source: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
    # Never `expand` the source: its gradient would have the whole shape.
    source = source[(None,) * (len(shape) + 1 - source.dim())]
    first, dtype = indices.new_zeros(indices.shape[1]), source.dtype
    if source.shape[1:] != shape and source.requires_grad and source.is_floating_point():
        source = source.double()  # The gradient of a broadcast element is a long sum.
    chosen = [index if size != 1 else first for index, size in zip(indices, source.shape[1:], strict=False)]
    return source[(first, *chosen)].to(dtype).expand(len(first), *shape[len(indices) :])


def sum_runs(values: Tensor, counts: Tensor) -> Tensor:
    """Sum consecutive runs of these lengths, in a fixed order and rounded once."""
    if values.is_floating_point() and values.numel():
        return torch.segment_reduce(values.double(), "sum", lengths=counts, unsafe=True).to(values.dtype)
    return values.new_zeros(len(counts), *values.shape[1:]).index_add_(0, torch.repeat_interleave(counts), values)


class _SumRuns(torch.autograd.Function):
    """`segment_reduce` has no second derivative."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, counts: Tensor) -> Tensor:
        ctx.counts = counts
        return sum_runs(values, counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad.repeat_interleave(ctx.counts, 0), None
