"""Dropout, and the seeds that attention's dropout takes too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.dense import dropout as kernels
from tilewright.ops.checks import as_float, check_floats
from tilewright.ops.library import define


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """`torch.nn.functional.dropout`. It follows torch's seed, but draws other masks, and keeps none for backward."""
    p = checked_probability("dropout", p, ValueError)
    if not isinstance(training, bool):
        raise TypeError(f"dropout: training must be a bool, but got {training!r}")
    if isinstance(input, Tensor) and (p == 0 or not training):
        return input
    check_floats("dropout", input=input)
    out = seeded_dropout(input, new_seed(input), p, None)
    return input.copy_(out) if inplace else out


def checked_probability(function: str, p: Any, error: type[Exception]) -> float:
    p = as_float(function, "the dropout probability", p)
    if not 0 <= p <= 1:
        raise error(f"{function}: dropout probability has to be between 0 and 1, but got {p}")
    return p


def new_seed(beside: Tensor) -> Tensor:
    """Torch's generator draws it on the device, so checkpointing, resuming and CUDA graphs treat it as any draw."""
    return torch.randint(2**62, (1,), dtype=torch.int64, device=beside.device)


def _save(ctx: Any, out: Tensor, x: Tensor, seed: Tensor, p: float, strides: Any) -> None:
    ctx.save_for_backward(seed)
    ctx.options = p, out.stride()


seeded_dropout: Any = define(
    "dropout(Tensor x, Tensor seed, float p, SymInt[]? strides) -> Tensor",
    run=kernels.dropout,
    save=_save,
    backward=lambda ctx, grad: seeded_dropout(grad, *ctx.saved_tensors, *ctx.options),
)
