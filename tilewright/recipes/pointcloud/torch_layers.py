"""Twins in stock PyTorch of the sparse layers that the network uses, in the forms that it uses.

A convolution gathers each site's neighbours, which a search of sorted keys finds, and multiplies once.
"""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tilewright.tables.sharded.collectives import has_process_group


class VoxelTensor:
    def __init__(self, features: Tensor, coords: Tensor, spatial_shape: tuple[int, ...], batch_size: int) -> None:
        self.features, self.coords = features, coords.long()
        self.spatial_shape, self.batch_size = spatial_shape, batch_size
        self.tables: dict[int, Tensor] = {}

    def replace_feature(self, features: Tensor) -> VoxelTensor:
        result = copy.copy(self)
        result.features = features
        return result

    def __add__(self, other: VoxelTensor) -> VoxelTensor:
        return self.replace_feature(self.features + other.features)

    def keys_of(self, coords: Tensor) -> Tensor:
        depth, height, width = self.spatial_shape
        cloud, z, y, x = coords.unbind(-1)
        return ((cloud * depth + z) * height + y) * width + x

    def rows_in_windows(self, corners: Tensor, size: int) -> Tensor:
        """The row of each place in the cube at each corner. An absent site gets the row after the last."""
        steps = torch.arange(size, device=corners.device)
        places = corners[:, None] + F.pad(torch.cartesian_prod(steps, steps, steps), (1, 0))
        inside = ((places[..., 1:] >= 0) & (places[..., 1:] < places.new_tensor(self.spatial_shape))).all(-1)
        (keys, rows), wanted = self.keys_of(self.coords).sort(), self.keys_of(places)
        found = torch.searchsorted(keys, wanted).clamp(max=len(keys) - 1)
        return rows[found].where(inside & (keys[found] == wanted), len(keys))


class _Convolution(torch.nn.Module):
    def __init__(self, in_channels: int, out_channels: int, size: int, stride: int = 1, *, bias: bool) -> None:
        super().__init__()
        assert not bias
        self.size, self.stride = size, stride
        bound = (in_channels * size**3) ** -0.5
        weight = torch.empty(out_channels, size, size, size, in_channels)
        self.weight = torch.nn.Parameter(weight.uniform_(-bound, bound))

    def convolve(self, features: Tensor, table: Tensor) -> Tensor:
        weight = self.weight.flatten(1)
        gathered = F.pad(features, (0, 0, 0, 1)).index_select(0, table.flatten())
        return F.linear(gathered.view(len(table), weight.shape[1]), weight)


class SubmConv3d(_Convolution):
    def forward(self, x: VoxelTensor) -> VoxelTensor:
        if self.size not in x.tables:
            corners = x.coords - x.coords.new_tensor([0, 1, 1, 1]) * (self.size // 2)
            x.tables[self.size] = x.rows_in_windows(corners, self.size)
        return x.replace_feature(self.convolve(x.features, x.tables[self.size]))


class Conv3d(_Convolution):
    """Only for windows that tile the grid."""

    def forward(self, x: VoxelTensor) -> VoxelTensor:
        assert self.size == self.stride and not any(side % self.size for side in x.spatial_shape)
        scale = x.coords.new_tensor([1, self.stride, self.stride, self.stride])
        keys = x.keys_of(x.coords // scale).unique()
        coords = torch.stack(torch.unravel_index(keys, (max(x.batch_size, 1), *x.spatial_shape)), 1)
        features = self.convolve(x.features, x.rows_in_windows(coords * scale, self.size))
        return VoxelTensor(features, coords, tuple(side // self.stride for side in x.spatial_shape), x.batch_size)


class SyncBatchNorm(torch.nn.BatchNorm1d):
    """Torch's own needs a GPU, and `BatchNorm1d` two sites."""

    def __init__(self, width: int, momentum: float, activation: str | None) -> None:
        super().__init__(width, momentum=momentum)
        self.activation = activation

    def forward(self, input: Any) -> Any:
        is_shared = self.training and (has_process_group() or len(input.features) == 1)
        y = self._by_all_ranks(input.features) if is_shared else super().forward(input.features)
        return input.replace_feature(getattr(F, self.activation)(y) if self.activation else y)

    def _by_all_ranks(self, x: Tensor) -> Tensor:
        wide = x.double()
        moments = torch.stack([wide.new_full(wide.shape[1:], len(x)), wide.sum(0), wide.square().sum(0)])
        count, total, squares = _SumOverRanks.apply(moments)
        mean = total / count
        variance = squares / count - mean.square()
        running_mean, running_var, batches = self.buffers()
        with torch.no_grad():
            unbiased = torch.where(count > 1, variance * count / (count - 1), running_var)
            for running, value in ((running_mean, mean), (running_var, unbiased)):
                running.lerp_(value.to(running.dtype), self.momentum or 0.0)
            batches.add_(1)
        return ((wide - mean) * (variance + self.eps).rsqrt() * self.weight + self.bias).to(x.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        total = values.clone()
        if has_process_group():
            dist.all_reduce(total)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _SumOverRanks.apply(grad)


class ReLU(torch.nn.Module):
    def forward(self, x: VoxelTensor) -> VoxelTensor:
        return x.replace_feature(x.features.relu())


class GlobalAvgPool(torch.nn.Module):
    def forward(self, x: VoxelTensor) -> Tensor:
        clouds, features = x.coords[:, 0], x.features.to(torch.promote_types(x.features.dtype, torch.float32))
        sums = features.new_zeros(x.batch_size, features.shape[1]).index_add(0, clouds, features)
        return (sums / clouds.bincount(minlength=x.batch_size).clamp(min=1)[:, None]).to(x.features.dtype)
