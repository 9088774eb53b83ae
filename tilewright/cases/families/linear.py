"""Linear layers, with the bias and the activation in the epilogue."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import nn, ops
from tilewright.cases import onednn
from tilewright.cases.case import as_leaves
from tilewright.cases.declaration import Operator, benchmark
from tilewright.cases.maker import Maker
from tilewright.cases.workload import EAGER, OURS, Call, Contender, Workload, call_of


def _layer(make: Maker, rows: int, inputs: int, outputs: int) -> list[Tensor]:
    return [make.randn(rows, inputs), make.randn(outputs, inputs, scale=inputs**-0.5), make.randn(outputs)]


def _flops(x: Tensor, weight: Tensor, bias: Tensor) -> int:
    return (1 + x.requires_grad + weight.requires_grad) * 2 * len(x) * weight.numel()


def _small_module(make: Maker) -> Workload:
    x, weight, bias = as_leaves(_layer(make, 8, 64, 64), grad=True)

    def prepare(kind: type[torch.nn.Linear]) -> Call:
        layer = kind(64, 64, device=make.device, dtype=make.dtype)
        layer.load_state_dict({"weight": weight, "bias": bias})
        return call_of(lambda x, *_: layer(x), [x, *layer.parameters()])

    contenders = [Contender(OURS, partial(prepare, nn.Linear)), Contender(EAGER, partial(prepare, torch.nn.Linear))]
    return Workload(contenders, host_bound=True)


_declare = partial(Operator, inputs=_layer, flops=_flops, precision="matmul")
LINEAR = _declare(ops.linear, F.linear, summary="{} rows, {} to {}, bias")
GELU = _declare(
    partial(ops.linear, activation="gelu"), lambda *x: F.gelu(F.linear(*x)), summary="{} rows, {} to {}, bias, GELU"
)

CASES = [
    GELU.small("linear-gelu-odd", 19, 35, 21, derivatives=2),
    GELU.small("linear-small", 24, 40, 72, derivatives=0),
    LINEAR.small("linear-odd", 19, 35, 21),
    GELU.aligned("linear-gelu", 4096, 128, 2560, needs_tensor_cores=True),
    *GELU.benchmarks("linear-gelu", 1024, 768, 3072, onednn=onednn.linear_gelu),
    benchmark("linear-small-fwdbwd", "nn.Linear, 8 rows, 64 to 64: the cost of a call, with gradients", _small_module),
]
