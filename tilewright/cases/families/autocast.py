"""Under autocast a float32 weight gets its gradient unrounded. A case's result is that gradient."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import ops
from tilewright.cases.case import FLOAT32
from tilewright.cases.declaration import Operator, tensors
from tilewright.cases.workload import Function


def _weight_gradient(out: Tensor, weight: Tensor) -> Tensor:
    """The incoming gradient is whole numbers from -3 to 3, which every dtype holds exactly."""
    incoming = torch.arange(out.numel(), device=out.device).view(out.shape) % 7 - 3
    return torch.autograd.grad(out, weight, torch.empty_like(out).copy_(incoming))[0]


def _ours(function: Function, x: Tensor, weight: Tensor) -> Tensor:
    leaf = weight.detach().requires_grad_()
    with torch.autocast(x.device.type, torch.bfloat16):
        out = function(x, leaf)
    return _weight_gradient(out, leaf)


def _theirs(function: Function, x: Tensor, weight: Tensor) -> Tensor:
    leaf = weight.detach().requires_grad_()
    return _weight_gradient(function(x.bfloat16().to(x.dtype), leaf), leaf)


def _declare(ours: Function, theirs: Function, inputs: Callable[..., list[Tensor]]) -> Operator:
    return Operator(partial(_ours, ours), partial(_theirs, theirs), inputs, derivatives=0)


LINEAR, PLANES = _declare(ops.linear, F.linear, tensors), _declare(ops.conv2d, F.conv2d, tensors)
CONV = _declare(ops.conv2d, F.conv2d, lambda make, *shapes: [make.images(shape) for shape in shapes])

# None is small, because Triton's interpreter computes bfloat16 wrongly.
CASES = [
    LINEAR.aligned("accumulate-linear", (64, 1024), (2048, 1024), dtypes=FLOAT32),
    CONV.aligned("accumulate-conv", (1, 128, 8, 8), (128, 128, 3, 3), dtypes=FLOAT32),
    PLANES.unaligned("accumulate-odd-conv", (2, 3, 7, 6), (5, 3, 3, 3)),
]
