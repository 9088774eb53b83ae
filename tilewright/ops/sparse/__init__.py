"""Operators on sparse matrices and on voxels."""

from tilewright.ops.sparse.attention import attention
from tilewright.ops.sparse.binary import add, divide, mask_as, multiply, subtract
from tilewright.ops.sparse.graphs import aggregate, edge_dot
from tilewright.ops.sparse.masks import causal_mask, global_token_mask, sliding_window_mask
from tilewright.ops.sparse.pattern import Pattern
from tilewright.ops.sparse.pca import pca_lowrank
from tilewright.ops.sparse.products import addmm, masked_matmul, matmul, mv
from tilewright.ops.sparse.reduce import sum
from tilewright.ops.sparse.shape import is_same_shape, reshape, slice, transpose
from tilewright.ops.sparse.softmax import softmax
from tilewright.ops.sparse.unary import (
    abs,
    asin,
    asinh,
    atan,
    atanh,
    cast,
    coalesce,
    deg2rad,
    expm1,
    isnan,
    leaky_relu,
    log1p,
    neg,
    pow,
    rad2deg,
    relu,
    relu6,
    sin,
    sinh,
    sqrt,
    square,
    tan,
    tanh,
)
from tilewright.ops.sparse.voxels.conv import conv2d, conv3d, inverse_conv3d, subm_conv2d, subm_conv3d
from tilewright.ops.sparse.voxels.points import voxelize
from tilewright.ops.sparse.voxels.pooling import global_avg_pool, max_pool3d
from tilewright.ops.sparse.voxels.tensor import VoxelTensor

__all__ = [
    "Pattern",
    "VoxelTensor",
    "abs",
    "add",
    "addmm",
    "aggregate",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "attention",
    "cast",
    "causal_mask",
    "coalesce",
    "conv2d",
    "conv3d",
    "deg2rad",
    "divide",
    "edge_dot",
    "expm1",
    "global_avg_pool",
    "global_token_mask",
    "inverse_conv3d",
    "is_same_shape",
    "isnan",
    "leaky_relu",
    "log1p",
    "mask_as",
    "masked_matmul",
    "matmul",
    "max_pool3d",
    "multiply",
    "mv",
    "neg",
    "pca_lowrank",
    "pow",
    "rad2deg",
    "relu",
    "relu6",
    "reshape",
    "sin",
    "sinh",
    "slice",
    "sliding_window_mask",
    "softmax",
    "sqrt",
    "square",
    "subm_conv2d",
    "subm_conv3d",
    "subtract",
    "sum",
    "tan",
    "tanh",
    "transpose",
    "voxelize",
]
