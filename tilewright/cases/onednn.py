"""Products by oneDNN. PyTorch ships it, but sends float32 to MKL, which is half as fast on AMD's processors."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.runtime import torch_private


def matmul(a: Tensor, b: Tensor) -> Tensor:
    return torch_private.onednn_linear(a, b.T, None, "none", [], "")


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch_private.onednn_linear(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, ...]:
        (x, weight), (grad,) = ctx.saved_tensors, grads
        return matmul(grad, weight), matmul(grad.T, x), grad.sum(0)


def linear_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if x.requires_grad:
        return F.gelu(_Linear.apply(x, weight, bias))
    return torch_private.onednn_linear(x, weight, bias, "gelu", [], "none")
