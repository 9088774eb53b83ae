"""Layers for voxels, and a linear layer with sparse weights."""

from tilewright.nn.sparse.activation import LeakyReLU, ReLU, ReLU6, Softmax
from tilewright.nn.sparse.batch_norm import BatchNorm, SyncBatchNorm
from tilewright.nn.sparse.conv import Conv2d, Conv3d, InverseConv3d, SubmConv2d, SubmConv3d
from tilewright.nn.sparse.linear import Linear
from tilewright.nn.sparse.pooling import GlobalAvgPool, MaxPool3d
from tilewright.nn.sparse.sequential import Sequential
from tilewright.ops.sparse import VoxelTensor, voxelize

__all__ = [
    "BatchNorm",
    "Conv2d",
    "Conv3d",
    "GlobalAvgPool",
    "InverseConv3d",
    "LeakyReLU",
    "Linear",
    "MaxPool3d",
    "ReLU",
    "ReLU6",
    "Sequential",
    "Softmax",
    "SubmConv2d",
    "SubmConv3d",
    "SyncBatchNorm",
    "VoxelTensor",
    "voxelize",
]
