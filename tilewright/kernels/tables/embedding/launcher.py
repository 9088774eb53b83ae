"""Launch lookups and their gradients. Ids may have any shape, and `padding` is the id that gets no gradient, or -1."""

from __future__ import annotations

import math

import torch
import triton.language as tl

from tilewright.kernels.shared import gather as gathering
from tilewright.kernels.shared.segments import sum_rows_by_id
from tilewright.kernels.shared.sizes import cdiv
from tilewright.kernels.tables.embedding import kernels
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.executor import planned
from tilewright.runtime.launch import launch

_NORMS = {2.0: "two", 1.0: "one", 0.0: "nonzero", math.inf: "largest", -math.inf: "smallest"}


gather = planned(gathering.gather)


def renormalize(table: torch.Tensor, ids: torch.Tensor, max_norm: float, power: float) -> None:
    norm, count = _NORMS.get(power, "power"), ids.numel()
    tile = gathering.lookup_tile(target_of(table), table.shape[1])
    # A power is the exponential of a logarithm, which loses digits.
    wide = tl.float64 if norm == "power" or table.dtype == torch.float64 else tl.float32
    in_order = ids.reshape(-1).sort().values.contiguous()
    arguments = {"sorted_ids_ptr": in_order, "count": count, "max_norm": max_norm, "power": power, "NORM": norm}
    options = gathering.row_options(target_of(table), table, tile)
    launch(kernels.renormalize_rows, (cdiv(count, tile.rows),), FLOAT=wide, **arguments, **options)


def sparse_table(ids: torch.Tensor, values: torch.Tensor, rows: int) -> torch.Tensor:
    """It copies `ids` and keeps `values`. So will `.grad`, which optimizers change in place."""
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
