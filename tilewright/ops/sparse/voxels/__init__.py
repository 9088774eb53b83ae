"""Features at the occupied sites of a 2D or 3D grid, and the operators on them."""

from tilewright.ops.sparse.voxels.conv import conv2d, conv3d, inverse_conv3d, subm_conv2d, subm_conv3d
from tilewright.ops.sparse.voxels.points import voxelize
from tilewright.ops.sparse.voxels.pooling import global_avg_pool, max_pool3d
from tilewright.ops.sparse.voxels.tensor import VoxelTensor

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
