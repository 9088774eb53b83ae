"""Batch normalisation. The benchmarks have the sizes of ResNet-18."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import ops
from tilewright.cases.case import FLOAT16, FLOAT32
from tilewright.cases.declaration import Operator, passes
from tilewright.cases.maker import NCHW, NHWC, Maker


def _inputs(make: Maker, shape: tuple[int, ...], layout: torch.memory_format = NHWC, tracks: bool = True) -> list[Any]:
    """The running statistics come as a pair, which takes no gradient and may be updated."""
    steps = torch.arange(shape[1], device=make.device) % 8
    running = ((steps / 8 - 0.5).to(make.dtype), (steps / 4 + 0.5).to(make.dtype)) if tracks else (None, None)
    return [make.images(shape, layout), make.randn(shape[1]), make.randn(shape[1]), running]


def _ours(x: Tensor, weight: Tensor, bias: Tensor, running: Any, training: bool = True, **fused: Any) -> Tensor:
    return ops.batch_norm(x, running[0], running[1], weight, bias, training, **fused)


def _theirs(
    x: Tensor, weight: Tensor, bias: Tensor, running: Any, training: bool = True, activation: str = ""
) -> Tensor:
    mean, variance = (None if each is None else each.to(x.dtype) for each in running)
    y = F.batch_norm(x, mean, variance, weight, bias, training)
    return getattr(F, activation)(y, inplace=True) if activation else y


NORM = Operator(_ours, _theirs, _inputs, bytes_moved=passes(2, 5), both_layouts=True)

CASES = [
    NORM.using(activation="silu").small("batch_norm-odd", (3, 5, 7, 9), dtypes=FLOAT32 + FLOAT16),
    NORM.small("batch_norm-odd-planes", (5, 3, 7, 9), NCHW),
    NORM.small("batch_norm-odd-untracked", (5, 3, 7, 9), NCHW, False),
    NORM.using(training=False, activation="relu").small("batch_norm-odd-eval", (3, 5, 7, 9)),
    NORM.unaligned("batch_norm-twice", (8, 48, 7, 9), derivatives=2),
    NORM.using(activation="relu").aligned("batch_norm-relu", (8, 64, 56, 56)),
    *NORM.benchmarks("batch_norm-56x56", (16, 64, 56, 56)),
    *NORM.using(activation="relu").benchmarks("batch_norm-14x14-relu", (16, 256, 14, 14)),
    *NORM.using(training=False).benchmarks("batch_norm-eval", (16, 128, 28, 28)),
]
