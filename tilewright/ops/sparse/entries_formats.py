"""Split a sparse operand into `Entries` and join a result. CSR tensors and pairs go through `formats`."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.library import between_graphs
from tilewright.ops.sparse.entries import Entries, merged, ravel, sample, with_sparse_dims
from tilewright.ops.sparse.formats import Sparse, put_together, take_apart
from tilewright.ops.sparse.formats_autograd import mend_accumulation
from tilewright.ops.sparse.pattern import rows_of, trusted_pattern
from tilewright.ops.sparse.pattern_indices import check_coordinates, coordinates, from_positions
from tilewright.ops.sparse.shared_gradient import share_gradient

INT32_MAX = 2**31 - 1


def is_coo(operand: Any) -> bool:
    return isinstance(operand, Tensor) and operand.layout == torch.sparse_coo


@between_graphs
def split(function: str, name: str, operand: Sparse) -> Entries:
    """The checked and coalesced entries of a COO or CSR tensor or of a pair."""
    if not (isinstance(operand, Tensor) and is_coo(operand)):
        pattern, values = take_apart(function, name, operand)
        return Entries(coordinates(rows_of(pattern)), values, pattern.shape)
    stored = _stored(operand)
    check_coordinates(f"{function}: {name}", stored.indices, stored.shape)
    entries = merged(*stored)

    def track() -> tuple[Tensor, Tensor]:
        # A copy, because `t_` on the operand may overwrite them before the backward pass.
        own = entries._replace(indices=entries.indices.clone())
        return own.indices, mend_accumulation(operand, _CooValues.apply(operand, own))

    return entries._replace(values=share_gradient(operand, entries.values, entries.indices, track))


@between_graphs
def join(entries: Entries, like: Sparse) -> Sparse:
    """The entries in the form of `like`, or as a COO tensor if that form cannot hold them."""
    shape = entries.shape
    if is_coo(like) or len(shape) < (2 if isinstance(like, Tensor) else 1):
        return _coo(entries)
    entries = with_sparse_dims(entries, len(shape))
    if isinstance(like, Tensor) and not _evenly_filled(entries):
        return _coo(entries)
    with torch.inference_mode(isinstance(like, Tensor) and like.is_inference()):
        dtype = like.col_indices().dtype if isinstance(like, Tensor) else like[0].col_indices.dtype
    if max(len(entries.values), *shape) > INT32_MAX:
        dtype = torch.int64
    # Whether the values are still those of an operand depends on its pattern, so they are always copied.
    return put_together(trusted_pattern(*from_positions(entries.keys, shape, dtype)), entries.values.clone(), like)


def map_values(function: str, operand: Sparse, formula: Callable[[Tensor], Tensor]) -> Sparse:
    """Apply an elementwise function to the coalesced values."""
    if is_coo(operand):
        entries = split(function, "input", operand)
        return _coo(entries._replace(values=formula(entries.values)))
    pattern, values = take_apart(function, "input", operand)
    return put_together(pattern, formula(values), operand)


def _evenly_filled(entries: Entries) -> bool:
    """Torch's CSR form needs as many entries in every matrix of a batch."""
    matrices, nnz = math.prod(entries.shape[:-2]), len(entries.values)
    if matrices == 1 or not nnz:
        return True
    if nnz % matrices:
        return False
    owners = ravel(entries.indices[:-2], entries.shape)
    return torch.equal(owners, torch.arange(nnz, device=owners.device) // (nnz // matrices))


def _stored(tensor: Tensor) -> Entries:
    # A tensor made outside inference mode cannot give views of its parts inside it.
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        return Entries(tensor._indices(), tensor._values().detach(), tuple(tensor.shape))


def _coo(entries: Entries) -> Tensor:
    return _Coo.apply(entries.values, entries.indices, entries.shape)


class _CooValues(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, entries: Entries) -> Tensor:
        ctx.indices, ctx.shape = entries.indices, entries.shape
        return entries.values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _coo(Entries(ctx.indices, grad, ctx.shape)), None


class _Coo(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, indices: Tensor, shape: tuple[int, ...]) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.shape = shape
        ctx.set_materialize_grads(False)
        # Copies, because `neg_` and `t_` on the result would write to those of an operand or of another gradient.
        indices, values = (each.clone(memory_format=torch.contiguous_format) for each in (indices, values))
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=True, check_invariants=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        source = grad if grad.layout == torch.strided else split("backward", "the gradient", grad)
        return sample(source, ctx.saved_tensors[0], ctx.shape), None, None
