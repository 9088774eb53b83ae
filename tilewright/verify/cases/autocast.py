"""Under autocast a float32 weight gets its gradient unrounded. A case's result is that gradient."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import ops
from tilewright.verify.case import Case, Maker, Size


def _weight_gradient(out: Tensor, weight: Tensor) -> Tensor:
    """The incoming gradient is whole numbers from -3 to 3, which every dtype holds exactly."""
    incoming = torch.arange(out.numel(), device=out.device).view(out.shape) % 7 - 3
    return torch.autograd.grad(out, weight, torch.empty_like(out).copy_(incoming))[0]


def _ours(function: Callable[..., Tensor], x: Tensor, weight: Tensor) -> Tensor:
    leaf = weight.detach().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        out = function(x, leaf)
    return _weight_gradient(out, leaf)


def _theirs(function: Callable[..., Tensor], x: Tensor, weight: Tensor) -> Tensor:
    leaf = weight.detach().requires_grad_()
    return _weight_gradient(function(x.bfloat16().to(x.dtype), leaf), leaf)


def _case(name: str, function: str, inputs: Callable[[Maker], list[Tensor]], **options: Any) -> Case:
    ours, theirs = partial(_ours, getattr(ops, function)), partial(_theirs, getattr(F, function))
    return Case(f"accumulate-{name}", ours, theirs, inputs, derivatives=0, **options)


# None is SMALL, because Triton's interpreter computes bfloat16 wrongly.
CASES = [
    _case("linear", "linear", lambda make: [make.randn(64, 1024), make.randn(2048, 1024)], size=Size.ALIGNED),
    _case("conv", "conv2d", lambda make: [make.images(1, 128, 8, 8), make.images(128, 128, 3, 3)], size=Size.ALIGNED),
    _case("odd-conv", "conv2d", lambda make: [make.randn(2, 3, 7, 6), make.randn(5, 3, 3, 3)], size=Size.UNALIGNED),
]
