"""Pooling of voxel tensors. Absent sites do not count."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.kernels.shared.segments import sum_rows_by_id
from tilewright.kernels.sparse.voxels.pooling import max_pool, max_pool_grad
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.checks import check_floats
from tilewright.ops.embedding import embedding
from tilewright.ops.library import between_graphs, define
from tilewright.ops.sparse.voxels.grid import Sizes, checked_window
from tilewright.ops.sparse.voxels.history import extended
from tilewright.ops.sparse.voxels.tensor import VoxelTensor, check_voxels


def max_pool3d(
    x: VoxelTensor,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    indice_key: str | None = None,
) -> VoxelTensor:
    """The maximum over the sites in each window that holds one. `indice_key` names it for `inverse_conv3d`."""
    return _pool_windows(x, (kernel_size, kernel_size if stride is None else stride, padding, dilation), indice_key)


def global_avg_pool(x: VoxelTensor) -> Tensor:
    """(batch, channels): the mean over each sample's sites, or zeros if it has none."""
    check_voxels("global_avg_pool", x)
    check_floats("global_avg_pool", features=x.features)
    return average_rows(x.features, x.sites.axes[0], x.batch_size)


@between_graphs
def _pool_windows(x: VoxelTensor, settings: tuple[Sizes, ...], key: str | None) -> VoxelTensor:
    check_voxels("max_pool3d", x, 3)
    check_floats("max_pool3d", features=x.features)
    window = checked_window("max_pool3d", 3, *settings)
    sites, links = x.sites.strided("max_pool3d", window)
    out = _max_pool(x.features, links.neighbours, links.reverse)[0]
    return VoxelTensor(out, sites=sites, history=extended(x.history, x.sites, window, key))


def _differentiate_average(ctx: Any, grad: Tensor) -> Tensor:
    """Everything moves down a row, so that the group -1 gets zeros."""
    groups = ctx.saved_tensors[0].long() + 1
    counts = groups.new_zeros(grad.shape[0] + 1).index_add_(0, groups, torch.ones_like(groups))
    shares = F.pad(grad, (0, 0, 1, 0)) / counts.clamp(min=1).to(accumulator_dtype(grad.dtype))[:, None]
    return embedding(groups, shares.to(grad.dtype))


_max_pool_grad = define("sparse_max_pool_grad(Tensor grad, Tensor argmax, Tensor reverse) -> Tensor", run=max_pool_grad)
_max_pool = define(
    "sparse_max_pool(Tensor x, Tensor neighbours, Tensor reverse) -> (Tensor, Tensor)",
    run=max_pool,
    save=lambda ctx, output, x, neighbours, reverse: ctx.save_for_backward(output[1], reverse),
    backward=lambda ctx, grad, _: _max_pool_grad(grad, *ctx.saved_tensors),
)
# The mean of each group's rows. A row of the group -1 is left out.
average_rows = define(
    "average_rows(Tensor rows, Tensor groups, SymInt count) -> Tensor",
    run=lambda rows, groups, count: sum_rows_by_id(groups, rows, count, skipped_id=-1, average=True),
    fake=lambda rows, groups, count: rows.new_empty((count, rows.shape[1])),
    save=lambda ctx, output, rows, groups, count: ctx.save_for_backward(groups),
    backward=_differentiate_average,
)
