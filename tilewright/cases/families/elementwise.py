"""Activations, alone and fused with their neighbours."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import nn, ops
from tilewright.cases.case import ALL_DTYPES, BFLOAT16, FLOAT32, FLOAT64, Case, Size
from tilewright.cases.declaration import Operator, passes, tensors
from tilewright.kernels.shared.activations import ACTIVATIONS


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def _activation(name: str) -> Operator:
    if name == "gelu_tanh":
        return _activation("gelu").using(approximate="tanh")
    return Operator(
        getattr(ops, name), quick_gelu if name == "quick_gelu" else getattr(F, name), tensors, bytes_moved=passes(2, 5)
    )


def _bias_act(activation: str) -> Operator:
    function = getattr(F, activation)
    ours = partial(ops.bias_act, activation=activation)
    return Operator(ours, lambda x, bias: function(x + bias), tensors, bytes_moved=passes(2, 5))


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


RELU, GELU = _activation("relu"), _activation("gelu")
IN_PLACE = Operator(lambda x: ops.relu(x.clone(), inplace=True), F.relu, tensors)
ONE_CALL = Operator(ops.relu, torch.relu, tensors, "{} values: the cost of a call", host_bound=True)
SWIGLU = Operator(ops.swiglu, _swiglu, tensors, "two of {}", bytes_moved=passes(3, 8))
GEGLU = Operator(ops.geglu, lambda gate, up: F.gelu(gate) * up, tensors)
RESIDUAL = Operator(
    lambda x, bias, residual: ops.bias_act(x, bias, "silu", residual=residual),
    lambda x, bias, residual: F.silu(x + bias + residual),
    tensors,
)
_TOKENS = (4096, 1024)

CASES = [
    # PyTorch has no second derivative of hardsigmoid.
    *(_activation(name).small(f"{name}-odd", (1001,), derivatives=2) for name in ACTIVATIONS if name != "hardsigmoid"),
    _activation("softplus").using(beta=-1.5, threshold=2).small("softplus-odd-settings", (1001,), derivatives=2),
    # Without a second derivative to follow, each has a gradient operator of its own.
    *(_activation(name).small(f"{name}-once", (1001,)) for name in ACTIVATIONS),
    RESIDUAL.small("bias_act-odd", (7, 33), (33,), (7, 33)),
    GELU.small("gelu-dtypes", (37, 29), dtypes=ALL_DTYPES),
    IN_PLACE.small("relu-in-place", (1001,), derivatives=0),
    Case("tanh-strided", ops.tanh, F.tanh, lambda make: [make.randn(9, 20, 14)[::2, 1:, ::3].mT], dtypes=FLOAT64),
    Case("swiglu-odd", ops.swiglu, _swiglu, lambda make: [make.randn(33, 17), make.randn(17, 33).t()], derivatives=2),
    GEGLU.small("geglu-odd", (33, 17), (33, 1)),
    Case("flatten-odd", nn.Flatten(), torch.nn.Flatten(), lambda make: [make.images((2, 3, 7, 6))]),
    RELU.aligned("relu-large", (1024, 1024), dtypes=FLOAT32 + BFLOAT16),
    RELU.aligned("relu-64-bit", (2**31 + 4096,), derivatives=0, compile_only=True),
    Case("swiglu-halves", ops.swiglu, _swiglu, lambda make: make.randn(512, 4096).chunk(2, 1), Size.ALIGNED, BFLOAT16),
    RESIDUAL.aligned("bias_act-rows", (1024, 768), (768,), (1024, 768)),
    _bias_act("tanh").aligned("bias_act-planes", (8, 64, 32, 32), (64, 1, 1)),
    ONE_CALL.benchmark("elementwise-relu-small", (256,)),
    ONE_CALL.benchmark("elementwise-small-relu-fwdbwd", (256,), derivatives=1),
    # More than any last-level cache holds.
    RELU.benchmark("elementwise-relu-large", (32768, 1024)),
    *RELU.benchmarks("elementwise-relu", _TOKENS),
    *GELU.benchmarks("elementwise-gelu", _TOKENS),
    *_activation("silu").benchmarks("elementwise-silu", _TOKENS),
    *(
        _activation(name).benchmark(f"elementwise-{name}-fwdbwd", _TOKENS, derivatives=1)
        for name in ("quick_gelu", "hardsigmoid", "hardswish", "mish", "elu", "softplus")
    ),
    *SWIGLU.benchmarks("elementwise-swiglu", _TOKENS, _TOKENS),
    *_bias_act("gelu").benchmarks("elementwise-bias-gelu", _TOKENS, (1024,)),
]
