"""Dropout's masks in PyTorch's integers, so that a twin can drop what our kernels drop."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.cases.workload import Call
from tilewright.kernels.dense.dropout import ROW
from tilewright.ops.dropout import new_seed

_WORD = 2**32 - 1


def _signed(constant: int) -> int:
    return constant - 2**64 if constant >= 2**63 else constant


def _mix(bits: Tensor) -> Tensor:
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ ((bits >> shift) & (2 ** (64 - shift) - 1))) * _signed(factor)
    return bits


def stays(seed: Tensor, p: float, rows: Tensor, columns: Tensor) -> Tensor:
    """As `kernels/shared/random.py` decides it. `rows` and `columns` broadcast."""
    keys = _mix(_mix(seed) + (rows + 1) * _signed(0x9E3779B97F4A7C15))
    bits = (keys + columns * 0x9E3779B9) & _WORD
    bits = ((bits ^ (bits >> 16) ^ (keys >> 32)) * 0x7FEB352D) & _WORD
    bits = ((bits ^ (bits >> 15)) * 0x846CA68B) & _WORD
    return (bits ^ 2**31) >= round(p * 2**32)


def dropped(x: Tensor, seed: Tensor, p: float) -> Tensor:
    """For a contiguous result."""
    places = torch.arange(x.numel(), device=x.device).view(x.shape)
    return x * stays(seed, p, places // ROW.value, places % ROW.value) / (1 - p)


def attention_mask(scores: Sequence[int], seed: Tensor, p: float) -> Tensor:
    rows = torch.arange(math.prod(scores[:-1]), device=seed.device).view(*scores[:-1], 1)
    return stays(seed, p, rows, torch.arange(scores[-1], device=seed.device))


def reseeded(call: Call, device: torch.device) -> Call:
    """It draws the same each time: for our operators, `first_seed`."""
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator

    def same_draws() -> Sequence[Tensor]:
        generator.manual_seed(0)
        return list(call())

    return same_draws


def first_seed(beside: Tensor) -> Tensor:
    return next(iter(reseeded(lambda: [new_seed(beside)], beside.device)()))
