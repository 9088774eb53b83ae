"""The gradient of a table, dense or sparse. A sparse one has an entry for each id but padding, in memory of its own."""

from __future__ import annotations

import torch

from tilewright.kernels.embedding.launcher import Bags, gather, locate
from tilewright.kernels.segments.launcher import sum_rows_by_id
from tilewright.kernels.sizes import accumulator_dtype


def sparse_table(ids: torch.Tensor, values: torch.Tensor, rows: int) -> torch.Tensor:
    """Neither tensor is a view, so that autograd keeps them as `.grad` and does not copy them again."""
    indices = ids.unsqueeze(0).to(torch.int64, memory_format=torch.contiguous_format, copy=True)
    return torch.sparse_coo_tensor(indices, values, (rows, values.shape[1]), check_invariants=False)


def lookup_gradient(
    grad: torch.Tensor, ids: torch.Tensor, rows: int, padding: int, by_frequency: bool, sparse: bool
) -> torch.Tensor:
    ids, shape = ids.reshape(-1), (ids.numel(), grad.shape[-1])
    if not sparse:
        return sum_rows_by_id(ids, grad.reshape(shape), rows, skipped_id=padding, average=by_frequency)
    if padding >= 0:
        kept = (ids != padding).nonzero().squeeze(1)
        return sparse_table(ids.index_select(0, kept), gather(grad.reshape(shape), kept), rows)
    values = grad.new_empty(shape)
    values.view(grad.shape).copy_(grad)
    return sparse_table(ids, values, rows)


def bag_gradient(
    grad: torch.Tensor,
    bags: Bags,
    sample_weights: torch.Tensor | None,
    winners: torch.Tensor,
    sizes: torch.Tensor,
    rows: int,
    mode: str,
    padding: int,
    by_frequency: bool,
    sparse: bool,
) -> torch.Tensor:
    ids, wide = bags.ids.reshape(-1), accumulator_dtype(grad.dtype)
    if bags.number == 0:
        return lookup_gradient(grad, ids[:0], rows, -1, False, sparse)
    owners, scales = locate(bags, sizes if mode == "mean" else None, wide)
    if sample_weights is not None:
        scales = sample_weights.to(wide).contiguous().view(-1)
    if bags.closed:
        ids = ids.masked_fill(owners < 0, padding)
    if not sparse and mode != "max":
        return sum_rows_by_id(ids, grad, rows, skipped_id=padding, sources=owners, scales=scales, average=by_frequency)

    if sparse and (padding >= 0 or bags.closed):
        positions = (ids != padding).nonzero().squeeze(1)
        ids, owners = ids.index_select(0, positions), owners.index_select(0, positions)
        scales = None if scales is None else scales.index_select(0, positions)
    elif mode == "max":
        positions = torch.arange(len(ids), device=ids.device)
        owners.clamp_(min=0)
    values = gather(grad, owners, None, winners, positions) if mode == "max" else gather(grad, owners, scales)
    return sparse_table(ids, values, rows) if sparse else sum_rows_by_id(ids, values, rows, skipped_id=padding)
