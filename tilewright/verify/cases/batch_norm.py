"""Batch normalisation."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tilewright import ops
from tilewright.verify.case import BFLOAT16, Case, Maker, Size


def _torch_batch_norm(*args: Any, activation: str | None) -> torch.Tensor:
    y = F.batch_norm(*args)
    return y if activation is None else getattr(F, activation)(y)


def _call(
    function: Callable[..., torch.Tensor],
    training: bool,
    activation: str | None,
    x: torch.Tensor,
    *affine: torch.Tensor,
) -> torch.Tensor:
    """The running statistics are made here, because they take no gradient."""
    steps = torch.arange(x.shape[1], device=x.device) % 8
    mean, variance = (steps / 8 - 0.5).to(x.dtype), (steps / 4 + 0.5).to(x.dtype)
    return function(x, mean, variance, *affine, training, activation=activation)


def _norm(
    name: str,
    shape: tuple[int, ...],
    activation: str | None,
    planes: bool = False,
    training: bool = True,
    **options: Any,
) -> Case:
    def inputs(make: Maker) -> list[torch.Tensor]:
        return [(make.randn if planes else make.images)(*shape), make.randn(shape[1]), make.randn(shape[1])]

    ours, theirs = (partial(_call, each, training, activation) for each in (ops.batch_norm, _torch_batch_norm))
    return Case(f"batch_norm-{name}", ours, theirs, inputs, **options)


CASES = [
    _norm("relu", (8, 64, 56, 56), "relu", size=Size.ALIGNED, dtypes=BFLOAT16),
    _norm("odd", (3, 5, 7, 9), "silu", dtypes=(torch.float32, torch.float16)),
    _norm("odd-planes", (5, 3, 7, 9), None, planes=True),
    _norm("odd-eval", (3, 5, 7, 9), "relu", training=False),
]
