"""Pooling layers for voxels."""

from __future__ import annotations

import torch

from tilewright.ops import sparse
from tilewright.ops.sparse import VoxelTensor
from tilewright.ops.sparse.voxels.grid import Sizes, checked_window


class MaxPool3d(torch.nn.Module):
    """The greatest value among the sites in each window. Absent sites do not count as zeros."""

    takes_voxels = True

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        indice_key: str | None = None,
    ) -> None:
        super().__init__()
        stride = kernel_size if stride is None else stride
        window = checked_window("MaxPool3d", 3, kernel_size, stride, padding, dilation)
        self.kernel_size, self.stride, self.padding, self.dilation = window
        self.indice_key = indice_key

    def forward(self, input: VoxelTensor) -> VoxelTensor:
        geometry = self.kernel_size, self.stride, self.padding, self.dilation
        return sparse.max_pool3d(input, *geometry, indice_key=self.indice_key)

    def extra_repr(self) -> str:
        names = ["kernel_size", "stride", "padding", "dilation", *([] if self.indice_key is None else ["indice_key"])]
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


class GlobalAvgPool(torch.nn.Module):
    """The mean over each sample's sites, as a dense (batch, channels) tensor."""

    takes_voxels = True

    def forward(self, input: VoxelTensor) -> torch.Tensor:
        return sparse.global_avg_pool(input)
