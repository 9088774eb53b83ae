"""Kernels that were written for a GPU, run on the CPU by `tw.triton`."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import ops, triton
from tilewright.cases import gpu_style
from tilewright.cases.case import Case
from tilewright.cases.declaration import benchmark, tensors
from tilewright.cases.maker import Maker
from tilewright.cases.workload import EAGER, OURS, BenchError, Call, Contender, Function, Workload, call_of

Shape = tuple[int, ...]


def _enabled(make: Maker, function: Function, inputs: list[Tensor]) -> Call:
    if make.device.type != "cpu":
        raise BenchError("tw.triton runs kernels on a CPU")
    make.resources.enter_context(triton.enable())
    return call_of(function, inputs)


def _case(name: str, ours: Function, theirs: Function, *shapes: Shape, own: Any = None, flops: int = 0) -> Case:
    """`own` is the operator of ours that does the same. Without `flops`, each tensor passes through memory once."""

    def workload(make: Maker) -> Workload:
        inputs = tensors(make, *shapes)
        contenders = [
            Contender(OURS, partial(_enabled, make, ours, inputs)),
            Contender(EAGER, partial(call_of, theirs, inputs)),
            *([Contender("ops", partial(call_of, own, inputs))] if own else []),
        ]
        return Workload(contenders, flops, 0 if flops else sum(x.nbytes for x in (inputs[0], *inputs)))

    summary = ", ".join(" x ".join(map(str, shape)) for shape in shapes)
    return benchmark(f"triton-{name}", summary, workload)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias)


_LONG, _HEADS = (2**22,), (2, 8, 1024, 64)
_causal = partial(F.scaled_dot_product_attention, is_causal=True)

CASES = [
    _case("add", gpu_style.add, torch.add, _LONG, _LONG),
    _case("softmax", gpu_style.softmax, partial(torch.softmax, dim=1), (4096, 781)),
    _case("layer-norm", gpu_style.layer_norm, _layer_norm, (4096, 768), (768,), (768,)),
    *(
        _case(f"matmul-{n}", gpu_style.matmul, torch.matmul, (n, n), (n, n), own=ops.matmul, flops=2 * n**3)
        for n in (1024, 1000)
    ),
    _case("attention", gpu_style.causal_attention, _causal, *[_HEADS] * 3, flops=2 * math.prod(_HEADS) * _HEADS[2]),
    _case("flat-index", gpu_style.scale_channels, torch.mul, (16, 64, 56, 56), (64, 1, 1)),
    _case("data-mask", gpu_style.where_positive, lambda x, y: torch.where(x > 0, y, 0), _LONG, _LONG),
]
