"""Elementwise arithmetic in which one operand or both are sparse. A sparse result has the form of the first such."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.broadcasting import broadcasts_to
from tilewright.ops.sparse.entries import Entries, find, sample, unravel, with_sparse_dims
from tilewright.ops.sparse.entries_formats import join, map_values, split
from tilewright.ops.sparse.formats import Sparse, is_sparse
from tilewright.ops.sparse.pattern import Pattern

Formula = Callable[[Any, Any], Tensor]


def add(input: Sparse, other: Sparse, *, alpha: float = 1) -> Sparse:
    """`input + alpha * other` on the union of the patterns. With a dense operand the result is dense."""
    return _on_union("add", input, other, lambda x, y: torch.add(x, y, alpha=alpha))


def subtract(input: Sparse, other: Sparse, *, alpha: float = 1) -> Sparse:
    """`input - alpha * other` on the union of the patterns. With a dense operand the result is dense."""
    return _on_union("subtract", input, other, lambda x, y: torch.sub(x, y, alpha=alpha))


def multiply(input: Sparse | float, other: Sparse | float) -> Sparse:
    """The product on the intersection of the patterns. One operand may be a number, or dense and broadcast."""
    if not is_sparse(other):
        return _with_dense("multiply", input, other, torch.mul)
    if not is_sparse(input):
        return _with_dense("multiply", other, input, torch.mul)
    x, y = _split_both("multiply", input, other)
    places, found = find(y.keys, x.keys)
    return join(Entries(x.indices[:, found], x.values[found] * y.values[places[found]], x.shape), input)


def divide(input: Sparse, other: Sparse | float) -> Sparse:
    """The quotient on the pattern of `input`. `other` has the same pattern, is a number, or is dense and broadcast."""
    if not is_sparse(other):
        return _with_dense("divide", input, other, torch.div)
    x, y = _split_both("divide", input, other)
    if not torch.equal(x.indices, y.indices):
        raise ValueError(
            f"divide: input and other must have the same pattern, but their {len(x.values)} and {len(y.values)} "
            "entries lie at different positions"
        )
    return join(x._replace(values=x.values / y.values), input)


def mask_as(input: Sparse, mask: Sparse | Pattern) -> Sparse:
    """What `input` holds at the entries of `mask`, whose values do not count. A dense `input` is broadcast."""
    if isinstance(mask, Pattern):
        mask = mask, mask.col_indices
    with torch.no_grad():
        entries = split("mask_as", "mask", mask)
    source: Tensor | Entries
    if is_sparse(input):
        source = split("mask_as", "input", input)
        _check_alike("mask_as", source, entries)
    else:
        source = _checked_dense("mask_as", input, entries)
    return join(entries._replace(values=sample(source, entries.indices, entries.shape)), mask)


def _on_union(function: str, input: Sparse, other: Sparse, formula: Formula) -> Sparse:
    if isinstance(input, numbers.Number) or isinstance(other, numbers.Number):
        raise TypeError(f"{function}: a number would fill every absent entry. Both operands must be tensors")
    if not is_sparse(other):
        x = split(function, "input", input)
        return formula(_to_dense(x), _checked_dense(function, other, x))
    if not is_sparse(input):
        y = split(function, "other", other)
        return formula(_checked_dense(function, input, y), _to_dense(y))
    x, y = _split_both(function, input, other)
    indices = x.indices
    if not torch.equal(indices, y.indices):
        indices = unravel(torch.cat((x.keys, y.keys)).unique(), x.shape[: x.sparse_dim])
    return join(Entries(indices, formula(sample(x, indices, x.shape), sample(y, indices, x.shape)), x.shape), input)


def _with_dense(function: str, sparse: Any, dense: Any, formula: Formula) -> Sparse:
    if isinstance(dense, numbers.Number) or (isinstance(dense, Tensor) and not dense.dim()):
        return map_values(function, sparse, lambda values: formula(values, dense))
    x = split(function, "input", sparse)
    values = formula(x.values, sample(_checked_dense(function, dense, x), x.indices, x.shape))
    return join(x._replace(values=values), sparse)


def _to_dense(entries: Entries) -> Tensor:
    indices, values, shape = entries
    return values.new_zeros(1, *shape).index_put_((indices.new_zeros(len(values)), *indices), values)[0]


def _split_both(function: str, input: Any, other: Any) -> tuple[Entries, Entries]:
    x, y = split(function, "input", input), split(function, "other", other)
    _check_alike(function, x, y)
    return with_sparse_dims(x, y.sparse_dim), with_sparse_dims(y, x.sparse_dim)


def _check_alike(function: str, x: Entries, y: Entries) -> None:
    if x.shape != y.shape:
        raise RuntimeError(f"{function}: sparse operands must have the same shape, not {x.shape} and {y.shape}")
    _check_device(function, x.values, y.values)


def _checked_dense(function: str, dense: Any, sparse: Entries) -> Tensor:
    if not isinstance(dense, Tensor):
        raise TypeError(f"{function}: expected a tensor, not {type(dense).__name__}")
    if not broadcasts_to(dense.shape, sparse.shape):
        raise RuntimeError(
            f"{function}: the dense shape {tuple(dense.shape)} does not broadcast to the sparse shape {sparse.shape}"
        )
    _check_device(function, sparse.values, dense)
    return dense


def _check_device(function: str, x: Tensor, y: Tensor) -> None:
    if x.device != y.device:
        raise RuntimeError(f"{function}: expected all tensors to be on the same device, not {x.device} and {y.device}")
