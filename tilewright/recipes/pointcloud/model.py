"""The sparse ResNet, built from either engine's layers."""

from __future__ import annotations

import itertools
from typing import Any

import torch

from tilewright import nn
from tilewright.recipes.pointcloud import torch_layers
from tilewright.recipes.pointcloud.data import FEATURES, Voxels
from tilewright.recipes.recipe import library_of
from tilewright.recipes.settings import Engine
from tilewright.runtime.torch_private import disable_dynamo

WIDTHS = (16, 32, 64, 128)
# Each stage but the first halves the grid.
_GRID_MULTIPLE = 2 ** (len(WIDTHS) - 1)
# Above torch's 0.1, so that the running statistics catch up even in the few steps that a small folder gives.
_NORM_MOMENTUM = 0.3


class SparseResNet(torch.nn.Module):
    """A submanifold stem, then four stages of two residual blocks, with a stride-2 conv before each but the first.

    From one seed, both engines start from the same weights under the same names.
    """

    def __init__(self, engine: Engine, resolution: int, classes: int) -> None:
        super().__init__()
        layers: Any = torch_layers if engine == Engine.TORCH else nn.sparse
        self._voxel_tensor = layers.VoxelTensor
        self._grid = (resolution + -resolution % _GRID_MULTIPLE,) * 3
        entries = [layers.SubmConv3d(FEATURES, WIDTHS[0], 3, bias=False)]
        entries += [layers.Conv3d(*pair, 2, stride=2, bias=False) for pair in itertools.pairwise(WIDTHS)]
        self.stages = torch.nn.Sequential(*map(_stage, [layers] * len(WIDTHS), entries, WIDTHS))
        self.pool = layers.GlobalAvgPool()
        self.classifier = library_of(engine).nn.Linear(WIDTHS[-1], classes)

    def forward(self, voxels: Voxels) -> torch.Tensor:
        return self.classifier(self._describe(voxels))

    # Each layer's number of sites depends on the data, so torch.compile would start again at every step.
    @disable_dynamo
    def _describe(self, voxels: Voxels) -> torch.Tensor:
        return self.pool(self.stages(self._voxel_tensor(voxels.features, voxels.coords, self._grid, voxels.clouds)))


def _stage(layers: Any, entry: torch.nn.Module, width: int) -> torch.nn.Module:
    return torch.nn.Sequential(entry, _norm(layers, width, "relu"), _Block(layers, width), _Block(layers, width))


def _norm(layers: Any, width: int, activation: str | None = None) -> Any:
    norm = layers.SyncBatchNorm(width, momentum=_NORM_MOMENTUM, activation=activation)
    # Sparse sums vary far less than torch's first guess of 1, and what is left of that would swamp a short run's.
    norm.running_var.zero_()
    return norm


class _Block(torch.nn.Module):
    def __init__(self, layers: Any, width: int) -> None:
        super().__init__()
        self.conv1, self.norm1 = layers.SubmConv3d(width, width, 3, bias=False), _norm(layers, width, "relu")
        self.conv2, self.norm2 = layers.SubmConv3d(width, width, 3, bias=False), _norm(layers, width)
        self.relu = layers.ReLU()
        # The block starts as the identity, which speeds up the first epoch.
        torch.nn.init.zeros_(self.norm2.weight)

    def forward(self, x: Any) -> Any:
        return self.relu(self.norm2(self.conv2(self.norm1(self.conv1(x)))) + x)
