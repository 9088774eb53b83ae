"""Operators with autograd. One that has a twin in `torch` or `torch.nn.functional` takes the twin's arguments."""

from tilewright.ops import flops, sparse
from tilewright.ops.activations import (
    bias_act,
    elu,
    geglu,
    gelu,
    hardsigmoid,
    hardswish,
    leaky_relu,
    mish,
    quick_gelu,
    relu,
    relu6,
    sigmoid,
    silu,
    softplus,
    swiglu,
    tanh,
)
from tilewright.ops.attention import scaled_dot_product_attention
from tilewright.ops.batch_norm import batch_norm
from tilewright.ops.conv import conv1d, conv2d, conv3d, conv_transpose1d, conv_transpose2d, conv_transpose3d
from tilewright.ops.cross_entropy import cross_entropy
from tilewright.ops.dropout import dropout
from tilewright.ops.embedding import embedding
from tilewright.ops.embedding_bag import embedding_bag
from tilewright.ops.gemm import addmm, bmm, linear, matmul
from tilewright.ops.group_norm import group_norm
from tilewright.ops.grouped_mm import grouped_mm
from tilewright.ops.instance_norm import instance_norm
from tilewright.ops.interpolate import interpolate
from tilewright.ops.linear_cross_entropy import linear_cross_entropy
from tilewright.ops.norm import layer_norm, rms_norm
from tilewright.ops.pooling import (
    adaptive_avg_pool2d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from tilewright.ops.rotary import rotary_embedding
from tilewright.ops.softmax import log_softmax, softmax
from tilewright.ops.sparse_adam import sparse_adam_

flops.register()

__all__ = [
    "adaptive_avg_pool2d",
    "addmm",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "batch_norm",
    "bias_act",
    "bmm",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "dropout",
    "elu",
    "embedding",
    "embedding_bag",
    "geglu",
    "gelu",
    "group_norm",
    "grouped_mm",
    "hardsigmoid",
    "hardswish",
    "instance_norm",
    "interpolate",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "matmul",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "mish",
    "quick_gelu",
    "relu",
    "relu6",
    "rms_norm",
    "rotary_embedding",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "sparse",
    "sparse_adam_",
    "swiglu",
    "tanh",
]
