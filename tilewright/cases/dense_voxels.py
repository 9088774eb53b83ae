"""The twins of the voxel operators: PyTorch's dense ones, read at the sites that the sparse result has."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.ops.sparse import VoxelTensor


class DenseGrid(NamedTuple):
    """The sites at `coords` in a batch of grids, whose `size` is (batch, *spatial_shape)."""

    coords: Tensor
    size: Sequence[int]

    def voxels(self, features: Tensor) -> VoxelTensor:
        return VoxelTensor(features, self.coords, self.size[1:], self.size[0])

    def spread(self, features: Tensor, absent: float = 0.0) -> Tensor:
        """Channels first."""
        filled = features.new_full((*self.size, features.shape[1]), absent)
        return filled.index_put(tuple(self.coords.long().T), features).movedim(-1, 1)

    def gather(self, dense: Tensor) -> Tensor:
        return dense.movedim(1, -1)[tuple(self.coords.long().T)]

    def after(self, kernel: Sequence[int], *settings: Any) -> DenseGrid:
        """The positions whose window holds a site. `settings` are stride, padding and dilation."""
        occupied = self.spread(torch.ones(len(self.coords), 1, device=self.coords.device))
        counts = _convolve(occupied, occupied.new_ones(1, *kernel, 1), None, *settings)[:, 0]
        return DenseGrid((counts > 0.5).nonzero(), counts.shape)

    def subm_conv(self, features: Tensor, weight: Tensor, bias: Tensor | None = None, dilation: Any = 1) -> Tensor:
        return self.gather(_convolve(self.spread(features), weight, bias, 1, "same", dilation))

    def conv(self, features: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        return self.after(weight.shape[1:-1], *settings).gather(
            _convolve(self.spread(features), weight, bias, *settings)
        )

    def inverse_conv(self, features: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
        """From the sites `after` a convolution with these settings, back to these."""
        stride, padding, dilation = settings
        coarse = self.after(weight.shape[1:-1], *settings).spread(features)
        # The output padding covers the positions beyond the last window.
        spare = (torch.tensor(stride).expand(3) - 1).tolist()
        return self.gather(F.conv_transpose3d(coarse, weight.movedim(-1, 0), bias, stride, padding, spare, 1, dilation))

    def max_pool(self, features: Tensor, kernel: Sequence[int], stride: Any, padding: int, dilation: Any) -> Tensor:
        padded = F.pad(self.spread(features, -torch.inf), [padding] * 6, value=-torch.inf)
        pooled = F.max_pool3d(padded.contiguous(), list(kernel), stride, 0, dilation)
        return self.after(kernel, stride, padding, dilation).gather(pooled)

    def global_avg_pool(self, features: Tensor) -> Tensor:
        samples = (features[self.coords[:, 0] == sample] for sample in range(self.size[0]))
        return torch.stack([rows.mean(0) if len(rows) else rows.sum(0) for rows in samples])


def _convolve(dense: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Tensor:
    return (F.conv2d if dense.dim() == 4 else F.conv3d)(dense, weight.movedim(-1, 1), bias, *settings)


def random_coords(size: Sequence[int], share: float, generator: torch.Generator | None = None) -> Tensor:
    """About this share of all positions, in a random order."""
    coords = (torch.rand(tuple(size), generator=generator) < share).nonzero()
    return coords[torch.randperm(len(coords), generator=generator)]
