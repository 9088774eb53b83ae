"""Layers. One that computes what its twin in `torch.nn` does subclasses it, so constructors and state dicts match."""

from tilewright.nn import sparse
from tilewright.nn.activation import GELU, BiasAct, GeGLU, LeakyReLU, ReLU, ReLU6, Sigmoid, SiLU, SwiGLU, Tanh
from tilewright.nn.batch_norm import (
    BatchNorm1d,
    BatchNorm1dAct,
    BatchNorm2d,
    BatchNorm2dAct,
    BatchNorm3d,
    BatchNorm3dAct,
)
from tilewright.nn.conv import Conv1d, Conv1dAct, Conv2d, Conv2dAct
from tilewright.nn.conversion import Coverage, convert, coverage
from tilewright.nn.embedding import Embedding, EmbeddingBag
from tilewright.nn.flatten import Flatten
from tilewright.nn.hash_embedding import HashEmbedding, HashEmbeddingBag, ShardedHashEmbedding, ShardedHashEmbeddingBag
from tilewright.nn.linear import Linear, LinearAct
from tilewright.nn.linear_cross_entropy import LinearCrossEntropyLoss
from tilewright.nn.loss import CrossEntropyLoss
from tilewright.nn.mixed_precision import MixedPrecision
from tilewright.nn.norm import GroupNorm, LayerNorm, RMSNorm
from tilewright.nn.parallel import data_parallel
from tilewright.nn.pooling import AdaptiveAvgPool2d, AvgPool2d, MaxPool2d
from tilewright.nn.softmax import LogSoftmax, Softmax
from tilewright.ops.linear_cross_entropy_options import LinearCrossEntropyOptions

__all__ = [
    "GELU",
    "AdaptiveAvgPool2d",
    "AvgPool2d",
    "BatchNorm1d",
    "BatchNorm1dAct",
    "BatchNorm2d",
    "BatchNorm2dAct",
    "BatchNorm3d",
    "BatchNorm3dAct",
    "BiasAct",
    "Conv1d",
    "Conv1dAct",
    "Conv2d",
    "Conv2dAct",
    "Coverage",
    "CrossEntropyLoss",
    "Embedding",
    "EmbeddingBag",
    "Flatten",
    "GeGLU",
    "GroupNorm",
    "HashEmbedding",
    "HashEmbeddingBag",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LinearAct",
    "LinearCrossEntropyLoss",
    "LinearCrossEntropyOptions",
    "LogSoftmax",
    "MaxPool2d",
    "MixedPrecision",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "ShardedHashEmbedding",
    "ShardedHashEmbeddingBag",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "SwiGLU",
    "Tanh",
    "convert",
    "coverage",
    "data_parallel",
    "sparse",
]
