"""Sums over dimensions of a sparse tensor."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from tilewright.ops.sparse.entries import merged
from tilewright.ops.sparse.entries_formats import join, split
from tilewright.ops.sparse.formats import Sparse
from tilewright.ops.sparse.shape import distinct_dims


def sum(
    input: Sparse,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    axis: int | Sequence[int] | None = None,
) -> Sparse:
    """As `torch.sum`, where `axis` is another name for `dim`. The result is dense if no sparse dimension remains."""
    if dim is not None and axis is not None:
        raise TypeError("sum: give dim or axis, not both")
    if not isinstance(keepdim, bool):
        raise TypeError(f"sum: keepdim must be a bool, not {keepdim!r}. Pass a dtype as dtype=")
    indices, values, shape = split("sum", "input", input)
    chosen, sparse = axis if dim is None else dim, len(indices)
    dims = distinct_dims("sum", () if chosen is None else chosen, len(shape)) or range(len(shape))
    dtype = dtype or (values.dtype if values.is_floating_point() or values.is_complex() else torch.int64)
    values = values.to(dtype)
    dense_dims = [each - sparse + 1 for each in dims if each >= sparse]
    kept = [each for each in range(len(shape)) if keepdim or each not in dims]
    if not any(each < sparse for each in kept):
        return values.sum([0, *dense_dims], keepdim, dtype=dtype).reshape([1 if d in dims else shape[d] for d in kept])
    if dense_dims:
        # Wide, so that the two sums round once.
        values = values.sum(dense_dims, keepdim, dtype=torch.float64 if dtype.is_floating_point else dtype)
    indices = torch.stack([indices[each] * (each not in dims) for each in kept if each < sparse])
    entries = merged(indices, values, [1 if each in dims else shape[each] for each in kept])
    return join(entries._replace(values=entries.values.to(dtype)), input)
