"""Linear layers with the bias and the activation in the epilogue."""

from __future__ import annotations

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.bench.case import Setup, Workload, forward_and_backward
from tilewright.bench.contenders import function_contenders

ROWS, IN_FEATURES, OUT_FEATURES = 1024, 768, 3072


def linear_gelu(setup: Setup, grad: bool) -> Workload:
    def ours(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return tw.ops.linear(x, weight, bias, activation="gelu")

    def theirs(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return F.gelu(F.linear(x, weight, bias))

    inputs = [
        setup.randn(ROWS, IN_FEATURES, grad=grad),
        setup.randn(OUT_FEATURES, IN_FEATURES, scale=IN_FEATURES**-0.5, grad=grad),
        setup.randn(OUT_FEATURES, grad=grad),
    ]
    products = 3 if grad else 1
    return Workload(function_contenders(ours, theirs, inputs), flops=products * 2 * ROWS * IN_FEATURES * OUT_FEATURES)


CASES = forward_and_backward("linear-gelu", f"{ROWS} rows, {IN_FEATURES} to {OUT_FEATURES}, bias, GELU", linear_gelu)
