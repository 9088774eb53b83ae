"""Weight gradients that kernels add to `.grad`. A case's result is `.grad`, which starts equal to the weight."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import ops
from tilewright.ops.masters import Master
from tilewright.verify.case import Case, Maker, Size


def _ours(function: Callable[..., Tensor], x: Tensor, weight: Tensor) -> Tensor:
    master = Master(torch.nn.Parameter(weight.clone()))
    master.weight.grad = weight.clone()
    with torch.autocast(x.device.type, torch.bfloat16):
        out = function(x, master.weight)
    out.backward(torch.ones_like(out))
    return master.weight.grad


def _theirs(function: Callable[..., Tensor], x: Tensor, weight: Tensor) -> Tensor:
    leaf = weight.clone().requires_grad_()
    return weight + torch.autograd.grad(function(x.bfloat16().to(x.dtype), leaf).sum(), leaf)[0]


def _case(name: str, function: str, inputs: Callable[[Maker], list[Tensor]], **options: Any) -> Case:
    ours, theirs = partial(_ours, getattr(ops, function)), partial(_theirs, getattr(F, function))
    return Case(f"accumulate-{name}", ours, theirs, inputs, derivatives=0, **options)


# None is SMALL, because Triton's interpreter computes bfloat16 wrongly.
CASES = [
    _case("linear", "linear", lambda make: [make.randn(64, 1024), make.randn(2048, 1024)], size=Size.ALIGNED),
    _case("conv", "conv2d", lambda make: [make.images(1, 128, 8, 8), make.images(128, 128, 3, 3)], size=Size.ALIGNED),
    _case("odd-conv", "conv2d", lambda make: [make.randn(2, 3, 7, 6), make.randn(5, 3, 3, 3)], size=Size.UNALIGNED),
]
