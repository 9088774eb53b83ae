"""Layers. One that computes what its twin in `torch.nn` does subclasses it, so constructors and state dicts match."""

from tilewright.nn import sparse
from tilewright.nn.activation import (
    ELU,
    GELU,
    BiasAct,
    GeGLU,
    Hardsigmoid,
    Hardswish,
    LeakyReLU,
    Mish,
    QuickGELU,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softplus,
    SwiGLU,
    Tanh,
)
from tilewright.nn.batch_norm import (
    BatchNorm1d,
    BatchNorm1dAct,
    BatchNorm2d,
    BatchNorm2dAct,
    BatchNorm3d,
    BatchNorm3dAct,
)
from tilewright.nn.conv import (
    Conv1d,
    Conv1dAct,
    Conv2d,
    Conv2dAct,
    Conv3d,
    Conv3dAct,
    ConvTranspose1d,
    ConvTranspose1dAct,
    ConvTranspose2d,
    ConvTranspose2dAct,
    ConvTranspose3d,
    ConvTranspose3dAct,
)
from tilewright.nn.conversion import Coverage, convert, coverage, register, revert
from tilewright.nn.dropout import Dropout
from tilewright.nn.embedding import Embedding, EmbeddingBag
from tilewright.nn.flatten import Flatten
from tilewright.nn.hash_embedding import HashEmbedding, HashEmbeddingBag, ShardedHashEmbedding, ShardedHashEmbeddingBag
from tilewright.nn.linear import Linear, LinearAct
from tilewright.nn.linear_cross_entropy import LinearCrossEntropyLoss
from tilewright.nn.loss import CrossEntropyLoss
from tilewright.nn.mapped_embedding import MappedEmbedding, MappedEmbeddingBag
from tilewright.nn.mixed_precision import MixedPrecision
from tilewright.nn.norm import GroupNorm, InstanceNorm1d, InstanceNorm2d, InstanceNorm3d, LayerNorm, RMSNorm
from tilewright.nn.parallel import data_parallel
from tilewright.nn.pooling import (
    AdaptiveAvgPool2d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
    Upsample,
)
from tilewright.nn.softmax import LogSoftmax, Softmax
from tilewright.nn.table_collection import TableCollection
from tilewright.ops.linear_cross_entropy_options import LinearCrossEntropyOptions
from tilewright.tables.strings import string_keys

__all__ = [
    "ELU",
    "GELU",
    "AdaptiveAvgPool2d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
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
    "Conv3d",
    "Conv3dAct",
    "ConvTranspose1d",
    "ConvTranspose1dAct",
    "ConvTranspose2d",
    "ConvTranspose2dAct",
    "ConvTranspose3d",
    "ConvTranspose3dAct",
    "Coverage",
    "CrossEntropyLoss",
    "Dropout",
    "Embedding",
    "EmbeddingBag",
    "Flatten",
    "GeGLU",
    "GroupNorm",
    "Hardsigmoid",
    "Hardswish",
    "HashEmbedding",
    "HashEmbeddingBag",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "LeakyReLU",
    "Linear",
    "LinearAct",
    "LinearCrossEntropyLoss",
    "LinearCrossEntropyOptions",
    "LogSoftmax",
    "MappedEmbedding",
    "MappedEmbeddingBag",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Mish",
    "MixedPrecision",
    "QuickGELU",
    "RMSNorm",
    "ReLU",
    "ReLU6",
    "ShardedHashEmbedding",
    "ShardedHashEmbeddingBag",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softplus",
    "SwiGLU",
    "TableCollection",
    "Tanh",
    "Upsample",
    "convert",
    "coverage",
    "data_parallel",
    "register",
    "revert",
    "sparse",
    "string_keys",
]
