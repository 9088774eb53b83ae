"""Differentiable steps between a torch sparse tensor and its values. Torch's own may pass through a dense tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.sizes import accumulator_dtype
from tilewright.ops.sparse.pattern_indices import Merge, Rows, coordinates, positions, read_indices, unstacked


def values_of(tensor: Tensor, rows: Rows, merge: Merge | None) -> Tensor:
    """One value for each entry of `rows`, given what `read_indices` found in the tensor."""
    if not (tensor.requires_grad and torch.is_grad_enabled()):
        return _read_values(tensor, merge)
    values: Tensor = _Values.apply(tensor, rows, merge)
    return values


def assemble(rows: Rows, values: Tensor, layout: torch.layout) -> Tensor:
    if not (values.requires_grad and torch.is_grad_enabled()):
        return _build(rows, values, layout)
    tensor: Tensor = _Assemble.apply(values, rows, layout)
    return tensor


def values_at(source: Tensor, rows: Rows) -> Tensor:
    """What a dense or sparse tensor of the same shape holds at each entry of `rows`."""
    if source.layout == torch.strided:
        return source[tuple(coordinates(rows))]
    stored, merge = read_indices("a gradient", source)
    values = values_of(source, stored, merge)
    if _same(stored.col, rows.col) and _same(stored.crow, rows.crow):
        return values
    keys, wanted = positions(stored), positions(rows)
    places = torch.searchsorted(keys, wanted)
    found = torch.cat((keys, keys.new_full((1,), -1)))[places] == wanted
    return torch.cat((values, values.new_zeros(1))).index_select(0, torch.where(found, places, len(keys)))


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and ((a.dtype == b.dtype and a.data_ptr() == b.data_ptr()) or torch.equal(a, b))


def _read_values(tensor: Tensor, merge: Merge | None) -> Tensor:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        values = (tensor._values() if tensor.layout == torch.sparse_coo else tensor.values()).detach()
        indices = tensor._indices()[0] if tensor.layout == torch.sparse_coo else tensor.col_indices()
    if values.shape != indices.shape:
        raise ValueError(f"A sparse tensor has indices for {tuple(indices.shape)} values, not {tuple(values.shape)}")
    values = values.flatten()
    if merge is None:
        return values
    values = values.index_select(0, merge.order)
    if len(merge.counts) == len(values):
        return values
    if not values.is_floating_point():
        return values.new_zeros(len(merge.counts)).index_add_(0, torch.repeat_interleave(merge.counts), values)
    wide = values.to(accumulator_dtype(values.dtype))
    return torch.segment_reduce(wide, "sum", lengths=merge.counts, unsafe=True).to(values.dtype)


def _build(rows: Rows, values: Tensor, layout: torch.layout) -> Tensor:
    values = values.detach().contiguous()
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(coordinates(rows), values, rows.shape, is_coalesced=True, check_invariants=False)
    crow, col = unstacked(rows)
    return torch.sparse_csr_tensor(crow, col, values.view(col.shape), rows.shape, check_invariants=False)


class _Values(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, rows: Rows, merge: Merge | None) -> Tensor:
        ctx.rows, ctx.layout = rows, tensor.layout
        return _read_values(tensor, merge)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return assemble(ctx.rows, grad, ctx.layout), None, None


class _Assemble(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, rows: Rows, layout: torch.layout) -> Tensor:
        ctx.rows = rows
        ctx.set_materialize_grads(False)
        return _build(rows, values, layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        return None if grad is None else values_at(grad, ctx.rows), None, None
