"""Convolutions of images and volumes, and their transposes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import ops
from tilewright.cases.case import ALL_DTYPES, BFLOAT16, FLOAT32, Case
from tilewright.cases.declaration import Operator
from tilewright.cases.maker import NCHW, NHWC, Maker
from tilewright.kernels.dense.conv import winograd

Shape = tuple[int, ...]


def _layer(
    make: Maker, image: Shape, filters: Shape, layout: torch.memory_format = NHWC, bias: bool = True
) -> list[Tensor]:
    inputs = [make.images(image, layout), make.images(filters, layout, scale=math.prod(filters[1:]) ** -0.5)]
    return [*inputs, make.randn(filters[0])] if bias else inputs


def _flops(x: Tensor, weight: Tensor, *_: Tensor, **settings: Any) -> int:
    outputs = (F.conv2d if x.dim() == 4 else F.conv3d)(x.to("meta"), weight.to("meta"), **settings).numel()
    return (1 + x.requires_grad + weight.requires_grad) * 2 * outputs * weight[0].numel()


def _transposed_layer(make: Maker, image: Shape, filters: Shape, layout: torch.memory_format = NHWC) -> list[Tensor]:
    """Of one group."""
    return [*_layer(make, image, filters, layout, False), make.randn(filters[1])]


def _transposed(axes: int) -> Operator:
    def flops(x: Tensor, weight: Tensor, *_: Tensor, **__: Any) -> int:
        return (1 + x.requires_grad + weight.requires_grad) * 2 * x.numel() * weight[0].numel()

    ours, theirs = (getattr(library, f"conv_transpose{axes}d") for library in (ops, F))
    return Operator(ours, theirs, _transposed_layer, "{} by {}", flops=flops, precision="conv", both_layouts=True)


VOLUMES = Operator(ops.conv3d, F.conv3d, _layer, "{} by {}", flops=_flops, precision="conv", both_layouts=True)
PADDED_VOLUMES, UP, UP_3D = VOLUMES.using(padding=1), _transposed(2).using(stride=2), _transposed(3).using(stride=2)
CONV = Operator(ops.conv2d, F.conv2d, _layer, "{} by {}", flops=_flops, precision="conv", both_layouts=True)
PADDED = CONV.using(padding=1)
STRIDED, STEM, SHORTCUT = PADDED.using(stride=2), CONV.using(stride=2, padding=3), CONV.using(stride=2)
_on_tensor_cores = partial(Operator.aligned, needs_tensor_cores=True)
_by_winograd = partial(winograd.method.pinned, uses_winograd=True, for_weight_grad=True)
# A network's first layer reads the data, which needs no gradient.
_FIRST_LAYER = [0]


def _without_bias(conv: Operator, name: str, image: Shape, filters: Shape, **traits: Any) -> list[Case]:
    return conv.benchmarks(name, image, filters, NHWC, False, **traits)


CASES = [
    PADDED.small("conv2d-odd", (2, 3, 7, 6), (5, 3, 3, 3), NCHW, dtypes=ALL_DTYPES),
    PADDED.small("conv2d-odd-stem", (2, 3, 7, 6), (16, 3, 3, 3)),
    CONV.using(stride=2, dilation=2, groups=2).small("conv2d-odd-dilated", (2, 6, 9, 8), (4, 3, 2, 2)),
    PADDED.using(groups=5).small("conv2d-odd-depthwise", (2, 5, 7, 6), (5, 1, 3, 3)),
    PADDED.using(groups=5).small("conv2d-odd-narrow-groups", (2, 20, 7, 6), (20, 4, 3, 3)),
    PADDED.small("conv2d-odd-winograd", (1, 2, 3, 4), (3, 2, 3, 3), pins=_by_winograd, reads_values=True),
    CONV.small("conv2d-odd-one-channel", (2, 1, 7, 6), (19, 1, 3, 3)),
    PADDED_VOLUMES.using(stride=(2, 1, 1)).small("conv3d-odd", (2, 3, 3, 2, 4), (5, 3, 3, 2, 2)),
    PADDED_VOLUMES.using(groups=5).small("conv3d-odd-depthwise", (1, 5, 2, 2, 3), (5, 1, 2, 2, 3)),
    UP.using(padding=1, output_padding=1).small("conv_transpose2d-odd", (2, 3, 4, 3), (3, 5, 3, 3), NCHW),
    _on_tensor_cores(PADDED_VOLUMES, "conv3d-3x3x3", (2, 64, 8, 24, 24), (64, 64, 3, 3, 3)),
    PADDED_VOLUMES.using(groups=64).aligned("conv3d-depthwise", (2, 64, 8, 24, 24), (64, 1, 3, 3, 3)),
    _on_tensor_cores(UP.using(padding=1), "conv_transpose2d-4x4", (8, 128, 16, 16), (128, 64, 4, 4)),
    _on_tensor_cores(PADDED, "conv2d-3x3", (10, 64, 56, 56), (64, 64, 3, 3)),
    _on_tensor_cores(PADDED, "conv2d-3x3-wide", (5, 128, 56, 56), (128, 128, 3, 3)),
    _on_tensor_cores(CONV, "conv2d-3x3-narrow", (64, 16, 26, 26), (32, 16, 3, 3)),
    _on_tensor_cores(STRIDED, "conv2d-strided", (2, 64, 28, 28), (128, 64, 3, 3)),
    _on_tensor_cores(CONV, "conv2d-1x1", (16, 128, 56, 56), (128, 128, 1, 1)),
    _on_tensor_cores(PADDED, "conv2d-multiples-of-8", (5, 72, 56, 56), (120, 72, 3, 3)),
    _on_tensor_cores(PADDED.using(groups=4), "conv2d-grouped", (2, 128, 14, 14), (128, 32, 3, 3)),
    _on_tensor_cores(CONV, "conv2d-planes", (8, 64, 32, 32), (64, 64, 1, 1), NCHW),
    _on_tensor_cores(PADDED, "conv2d-64-bit", (520, 64, 256, 256), (64, 64, 3, 3), compile_only=True),
    PADDED.using(groups=72).aligned("conv2d-depthwise-multiples-of-8", (12, 72, 28, 28), (72, 1, 3, 3)),
    PADDED.using(groups=128).aligned("conv2d-depthwise", (8, 128, 28, 28), (128, 1, 3, 3)),
    PADDED.aligned("conv2d-float32", (8, 32, 20, 20), (64, 32, 3, 3), dtypes=FLOAT32),
    PADDED.aligned(
        "conv2d-tf32", (16, 64, 56, 56), (64, 64, 3, 3), dtypes=FLOAT32, allows_tf32=True, compile_only=True
    ),
    PADDED.unaligned("conv2d-winograd", (3, 72, 15, 13), (136, 72, 3, 3)),
    STEM.unaligned("conv2d-stem", (2, 3, 64, 64), (64, 3, 7, 7), dtypes=BFLOAT16),
    *CONV.benchmarks("conv-mnist-1", (64, 1, 28, 28), (16, 1, 3, 3), constants=_FIRST_LAYER),
    *CONV.benchmarks("conv-mnist-2", (64, 16, 26, 26), (32, 16, 3, 3)),
    # Every distinct convolution of ResNet-18 on images of 224 x 224.
    *_without_bias(STEM, "conv-resnet-stem", (16, 3, 224, 224), (64, 3, 7, 7), constants=_FIRST_LAYER),
    *_without_bias(PADDED, "conv-resnet-64", (16, 64, 56, 56), (64, 64, 3, 3)),
    *_without_bias(PADDED, "conv-resnet-128", (16, 128, 28, 28), (128, 128, 3, 3)),
    *_without_bias(PADDED, "conv-resnet-256", (16, 256, 14, 14), (256, 256, 3, 3)),
    *_without_bias(PADDED, "conv-resnet-512", (16, 512, 7, 7), (512, 512, 3, 3)),
    *_without_bias(STRIDED, "conv-resnet-strided-128", (16, 64, 56, 56), (128, 64, 3, 3)),
    *_without_bias(STRIDED, "conv-resnet-strided-256", (16, 128, 28, 28), (256, 128, 3, 3)),
    *_without_bias(STRIDED, "conv-resnet-strided-512", (16, 256, 14, 14), (512, 256, 3, 3)),
    *_without_bias(SHORTCUT, "conv-resnet-shortcut-128", (16, 64, 56, 56), (128, 64, 1, 1)),
    *_without_bias(SHORTCUT, "conv-resnet-shortcut-256", (16, 128, 28, 28), (256, 128, 1, 1)),
    *_without_bias(SHORTCUT, "conv-resnet-shortcut-512", (16, 256, 14, 14), (512, 256, 1, 1)),
    *_without_bias(CONV, "conv-1x1", (16, 256, 28, 28), (64, 256, 1, 1)),
    *_without_bias(PADDED.using(groups=8), "conv-grouped", (16, 256, 14, 14), (256, 32, 3, 3)),
    *_without_bias(PADDED.using(groups=32), "conv-narrow-groups", (8, 128, 56, 56), (128, 4, 3, 3)),
    *_without_bias(CONV.using(groups=120, padding=2), "conv-depthwise-5x5", (16, 120, 28, 28), (120, 1, 5, 5)),
    *_without_bias(CONV.using(groups=96, padding=3), "conv-depthwise-7x7", (8, 96, 56, 56), (96, 1, 7, 7)),
    *_without_bias(PADDED.using(groups=192), "conv-depthwise", (16, 192, 28, 28), (192, 1, 3, 3)),
    *_without_bias(STRIDED.using(groups=96), "conv-depthwise-strided", (16, 96, 56, 56), (96, 1, 3, 3)),
    *PADDED_VOLUMES.benchmarks("conv-3d-32", (1, 32, 32, 32, 32), (32, 32, 3, 3, 3)),
    *PADDED_VOLUMES.benchmarks("conv-3d-128", (2, 128, 8, 14, 14), (128, 128, 3, 3, 3)),
    *PADDED_VOLUMES.using(stride=2).benchmarks("conv-3d-strided", (2, 64, 16, 28, 28), (128, 64, 3, 3, 3)),
    *PADDED_VOLUMES.benchmarks("conv-3d-one-channel", (1, 1, 48, 48, 48), (32, 1, 3, 3, 3), constants=_FIRST_LAYER),
    *PADDED_VOLUMES.using(groups=96).benchmarks("conv-3d-depthwise", (2, 96, 8, 28, 28), (96, 1, 3, 3, 3)),
    *_transposed(1)
    .using(stride=8, padding=4)
    .benchmarks("conv-transposed-1d-vocoder", (4, 256, 256), (256, 128, 16), NCHW),
    *UP.benchmarks("conv-transposed-2d-2x2", (4, 256, 32, 32), (256, 128, 2, 2)),
    *UP.using(padding=1).benchmarks("conv-transposed-2d-4x4", (16, 256, 16, 16), (256, 128, 4, 4)),
    *UP_3D.benchmarks("conv-transposed-3d-2x2x2", (1, 128, 16, 16, 16), (128, 64, 2, 2, 2)),
]
