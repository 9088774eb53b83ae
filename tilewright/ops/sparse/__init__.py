"""Operators on sparse matrices and on voxels."""

from tilewright.ops.sparse.attention import attention
from tilewright.ops.sparse.masks import causal_mask, global_token_mask, sliding_window_mask
from tilewright.ops.sparse.pattern import Pattern
from tilewright.ops.sparse.products import addmm, masked_matmul, matmul, mv
from tilewright.ops.sparse.softmax import softmax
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
    "Pattern",
    "VoxelTensor",
    "addmm",
    "attention",
    "causal_mask",
    "conv2d",
    "conv3d",
    "global_avg_pool",
    "global_token_mask",
    "inverse_conv3d",
    "masked_matmul",
    "matmul",
    "max_pool3d",
    "mv",
    "sliding_window_mask",
    "softmax",
    "subm_conv2d",
    "subm_conv3d",
    "voxelize",
]
