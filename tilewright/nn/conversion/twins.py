"""Which of our classes stands in for which."""

from __future__ import annotations

import torch

from tilewright.nn import (
    activation,
    batch_norm,
    conv,
    dropout,
    embedding,
    flatten,
    linear,
    linear_cross_entropy,
    loss,
    norm,
    pooling,
    softmax,
)
from tilewright.nn.conversion import adapters

PRODUCTS = (
    linear.Linear,
    conv.Conv1d,
    conv.Conv2d,
    conv.Conv3d,
    conv.ConvTranspose1d,
    conv.ConvTranspose2d,
    conv.ConvTranspose3d,
)
ACTIVATIONS = (
    activation.ReLU,
    activation.ReLU6,
    activation.LeakyReLU,
    activation.GELU,
    activation.SiLU,
    activation.Sigmoid,
    activation.Tanh,
    activation.ELU,
    activation.Hardsigmoid,
    activation.Hardswish,
    activation.Mish,
    activation.Softplus,
    activation.QuickGELU,
)
_OTHERS = (
    dropout.Dropout,
    embedding.Embedding,
    embedding.EmbeddingBag,
    flatten.Flatten,
    norm.LayerNorm,
    norm.RMSNorm,
    norm.GroupNorm,
    norm.InstanceNorm1d,
    norm.InstanceNorm2d,
    norm.InstanceNorm3d,
    pooling.MaxPool1d,
    pooling.MaxPool2d,
    pooling.MaxPool3d,
    pooling.AvgPool1d,
    pooling.AvgPool2d,
    pooling.AvgPool3d,
    pooling.Upsample,
    pooling.AdaptiveAvgPool2d,
    softmax.Softmax,
    softmax.LogSoftmax,
    loss.CrossEntropyLoss,
    linear_cross_entropy.LinearCrossEntropyLoss,
)
# Those with an `activated` method.
FUSING = (*PRODUCTS, batch_norm.BatchNorm1d, batch_norm.BatchNorm2d, batch_norm.BatchNorm3d)
# What Inductor could fuse with its neighbours, if it stayed torch's.
POINTWISE = (*ACTIVATIONS, *adapters.ACTIVATIONS, dropout.Dropout)

WITH_TWINS = (*FUSING, *ACTIVATIONS, *_OTHERS)

# Older releases of torch lack some twins.
_TWINS = {getattr(torch.nn, ours.__name__, None): ours for ours in WITH_TWINS}
# By name, so that transformers is never imported.
_ADAPTERS: dict[str, type] = {
    "transformers.pytorch_utils.Conv1D": adapters.TransposedLinear,
    "transformers.activations.GELUActivation": adapters.ExactGelu,
    "transformers.activations.NewGELUActivation": adapters.TanhGelu,
    "transformers.activations.FastGELUActivation": adapters.TanhGelu,
    "transformers.activations.AccurateGELUActivation": adapters.TanhGelu,
    "transformers.activations.GELUTanh": adapters.TanhGelu,
    "transformers.activations.PytorchGELUTanh": adapters.TanhGelu,
    "transformers.activations.SiLUActivation": adapters.Silu,
    "transformers.activations.QuickGELUActivation": adapters.QuickGelu,
    "timm.layers.activations.QuickGELU": adapters.QuickGelu,
    "timm.layers.activations.GELU": adapters.ExactGelu,
    "timm.layers.activations.GELUTanh": adapters.TanhGelu,
    "timm.layers.activations.Swish": adapters.Silu,
    "timm.layers.activations.Mish": adapters.Mish,
    "timm.layers.activations.Sigmoid": adapters.Sigmoid,
    "timm.layers.activations.Tanh": adapters.Tanh,
    "timm.layers.activations.HardSwish": adapters.Hardswish,
    "timm.layers.activations.HardSigmoid": adapters.Hardsigmoid,
}


def stand_in_for(cls: type) -> type | None:
    """A subclass of `cls` if that is torch's, and otherwise an adapter."""
    return _TWINS.get(cls) or _ADAPTERS.get(f"{cls.__module__}.{cls.__qualname__}")
