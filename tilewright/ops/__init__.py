"""Operators with autograd. One that has a twin in `torch` or `torch.nn.functional` takes the twin's arguments."""

from tilewright.ops import sparse
from tilewright.ops.activations import bias_act, geglu, gelu, leaky_relu, relu, relu6, sigmoid, silu, swiglu, tanh
from tilewright.ops.attention import scaled_dot_product_attention
from tilewright.ops.batch_norm import batch_norm
from tilewright.ops.conv import conv1d, conv2d
from tilewright.ops.cross_entropy import cross_entropy
from tilewright.ops.dropout import dropout
from tilewright.ops.embedding import embedding
from tilewright.ops.embedding_bag import embedding_bag
from tilewright.ops.gemm import addmm, bmm, linear, matmul
from tilewright.ops.group_norm import group_norm
from tilewright.ops.linear_cross_entropy import linear_cross_entropy
from tilewright.ops.norm import layer_norm, rms_norm
from tilewright.ops.pooling import adaptive_avg_pool2d, avg_pool2d, max_pool2d
from tilewright.ops.softmax import log_softmax, softmax
from tilewright.ops.sparse_adam import sparse_adam_

__all__ = [
    "adaptive_avg_pool2d",
    "addmm",
    "avg_pool2d",
    "batch_norm",
    "bias_act",
    "bmm",
    "conv1d",
    "conv2d",
    "cross_entropy",
    "dropout",
    "embedding",
    "embedding_bag",
    "geglu",
    "gelu",
    "group_norm",
    "layer_norm",
    "leaky_relu",
    "linear",
    "linear_cross_entropy",
    "log_softmax",
    "matmul",
    "max_pool2d",
    "relu",
    "relu6",
    "rms_norm",
    "scaled_dot_product_attention",
    "sigmoid",
    "silu",
    "softmax",
    "sparse",
    "sparse_adam_",
    "swiglu",
    "tanh",
]
