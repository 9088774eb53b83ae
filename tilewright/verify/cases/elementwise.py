"""Activations, gates and bias."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
import torch.nn.functional as F

from tilewright import ops
from tilewright.kernels.shared.activations import ACTIVATIONS
from tilewright.verify.case import ALL_DTYPES, BFLOAT16, Case, Maker, Size

_aligned = partial(Case, size=Size.ALIGNED, dtypes=BFLOAT16)


def _named(module: ModuleType, name: str) -> Callable[..., torch.Tensor]:
    return partial(module.gelu, approximate="tanh") if name == "gelu_tanh" else getattr(module, name)


def _swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(gate) * up


def _bias_act(x: torch.Tensor, bias: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
    return ops.bias_act(x, bias, "silu", residual=residual)


def _beyond_32_bits(make: Maker) -> list[torch.Tensor]:
    return [make.randn(2**31 + 4096)]


CASES = [
    *(
        Case(f"{name}-odd", _named(ops, name), _named(F, name), lambda make: [make.randn(1001)], derivatives=2)
        for name in ACTIVATIONS
    ),
    Case("gelu-dtypes", ops.gelu, F.gelu, lambda make: [make.randn(37, 29)], dtypes=ALL_DTYPES),
    Case(
        "tanh-strided", ops.tanh, F.tanh, lambda make: [make.randn(9, 20, 14)[::2, 1:, ::3].mT], dtypes=(torch.float64,)
    ),
    _aligned(
        "relu-large", ops.relu, F.relu, lambda make: [make.randn(1024, 1024)], dtypes=(torch.float32, torch.bfloat16)
    ),
    _aligned("relu-64-bit", ops.relu, F.relu, _beyond_32_bits, derivatives=0, compile_only=True),
    _aligned("swiglu-halves", ops.swiglu, _swiglu, lambda make: make.randn(512, 4096).chunk(2, 1)),
    Case("swiglu-odd", ops.swiglu, _swiglu, lambda make: [make.randn(33, 17), make.randn(17, 33).t()], derivatives=2),
    Case(
        "geglu-odd", ops.geglu, lambda gate, up: F.gelu(gate) * up, lambda make: [make.randn(33, 17), make.randn(33, 1)]
    ),
    _aligned(
        "bias_act-rows",
        _bias_act,
        lambda x, bias, residual: F.silu(x + bias + residual),
        lambda make: [make.randn(1024, 768), make.randn(768), make.randn(1024, 768)],
    ),
    _aligned(
        "bias_act-planes",
        partial(ops.bias_act, activation="tanh"),
        lambda x, bias: F.tanh(x + bias),
        lambda make: [make.randn(8, 64, 32, 32), make.randn(64, 1, 1)],
    ),
]
