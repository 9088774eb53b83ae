"""Softmax over the stored entries of a sparse tensor."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.kernels.sparse import softmax as kernels
from tilewright.ops.checks import autocast_dtype, check_floats, is_integer
from tilewright.ops.library import define
from tilewright.ops.sparse import pattern_indices
from tilewright.ops.sparse.formats import Sparse, put_together, take_apart
from tilewright.ops.sparse.pattern import rows_of


def softmax(input: Sparse, dim: int = -1, *, dtype: torch.dtype | None = None) -> Any:
    """Like `torch.sparse.softmax`: absent entries count as -inf. The result has the form and pattern of `input`.

    The values of a pair may be (entries, heads).
    """
    pattern, values = take_apart("softmax", "input", input, allows_heads=True)
    rank = len(pattern.shape)
    if not is_integer(dim):
        raise TypeError(f"softmax: dim must be an int, not {type(dim).__name__}")
    if not -rank <= dim < rank:
        raise IndexError(f"softmax: dim must be in the range [{-rank}, {rank - 1}], but got {dim}")
    # Autocast widens softmax on a GPU, and leaves it alone on a CPU.
    if dtype is None and values.is_cuda and values.itemsize == 2 and autocast_dtype(values) is not None:
        dtype = torch.float32 if values.is_floating_point() else None
    values = values if dtype is None else values.to(dtype)
    check_floats("softmax", input=values)
    if dim % rank == rank - 1:
        return put_together(pattern, _of_each_head(pattern.crow_indices, values), input)
    if dim % rank == rank - 2 and pattern._transpose is not None:
        crow, _, order = pattern._transpose
    else:
        crow, order = pattern_indices.lines_along(rows_of(pattern), dim % rank)
    found = _of_each_head(crow, values.index_select(0, order))
    return put_together(pattern, torch.zeros_like(found).index_copy(0, order.long(), found), input)


def _of_each_head(crow: torch.Tensor, values: torch.Tensor) -> Any:
    if values.dim() == 1:
        return _softmax(crow, values)
    # The heads become a batch of matrices.
    entries, heads = values.shape
    starts = crow[:-1] + entries * torch.arange(heads, device=crow.device)[:, None]
    stacked = torch.cat([starts.flatten(), starts.new_full((1,), entries * heads)])
    return _softmax(stacked, values.T.flatten()).view(heads, entries).T


_softmax = define(
    "sparse_softmax(Tensor crow, Tensor x) -> Tensor",
    run=kernels.softmax,
    save=lambda ctx, y, crow, x: ctx.save_for_backward(crow, y),
    backward=lambda ctx, grad: (None, _softmax_backward(*ctx.saved_tensors, grad)),
)
_softmax_backward: Any = define(
    "sparse_softmax_backward(Tensor crow, Tensor y, Tensor grad) -> Tensor", run=kernels.softmax
)
