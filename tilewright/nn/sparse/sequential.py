"""A container in which dense layers can follow sparse ones."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.ops.sparse import VoxelTensor


class Sequential(torch.nn.Sequential):
    """It gives a dense layer the features of a `VoxelTensor`, as (sites, channels), and keeps the sites.

    A layer gets the whole tensor if it, or any module within it, has the attribute `takes_voxels = True`. The voxel
    layers of `tw.nn.sparse` do.
    """

    takes_voxels = True

    def forward(self, input: Any) -> Any:
        for layer in self:
            if isinstance(input, VoxelTensor) and not any(
                getattr(each, "takes_voxels", False) for each in layer.modules()
            ):
                input = input.replace_feature(layer(input.features))
            else:
                input = layer(input)
        return input
