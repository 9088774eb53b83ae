"""Operators on sparse matrices and on voxels."""

from tilewright.ops.sparse.voxels import (
    VoxelTensor,
    conv2d,
    conv3d,
    global_avg_pool,
    inverse_conv3d,
    max_pool3d,
    subm_conv2d,
    subm_conv3d,
    voxelize,
)

__all__ = [
    "VoxelTensor",
    "conv2d",
    "conv3d",
    "global_avg_pool",
    "inverse_conv3d",
    "max_pool3d",
    "subm_conv2d",
    "subm_conv3d",
    "voxelize",
]
