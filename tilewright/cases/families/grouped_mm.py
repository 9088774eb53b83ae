"""Grouped matrix products, against a loop of PyTorch's."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.cases.case import ALL_DTYPES
from tilewright.cases.declaration import Operator
from tilewright.cases.maker import Maker


def _inputs(make: Maker, experts: int, tokens: int, depth: int, width: int) -> list[Any]:
    """The experts' shares are uneven, and the second gets no token. Weights are stored as a linear layer's are."""
    shares = torch.rand(experts, generator=make.generator) + 0.25
    shares[1] = 0
    ends = (shares.cumsum(0) / shares.sum() * tokens).round().int()
    sizes = ends.diff(prepend=ends.new_zeros(1)).tolist()
    return [
        make.randn(tokens, depth),
        make.randn(experts, width, depth, scale=depth**-0.5),
        ends.to(make.device),
        sizes,
    ]


def _ours(x: Tensor, weights: Tensor, ends: Tensor, _: list[int]) -> Tensor:
    return ops.grouped_mm(x, weights.mT, offs=ends)


def _loop(x: Tensor, weights: Tensor, _: Tensor, sizes: list[int]) -> Tensor:
    return torch.cat([rows @ weight.T for rows, weight in zip(x.split(sizes), weights.unbind(), strict=True)])


def _flops(x: Tensor, weights: Tensor, *_: Any) -> int:
    return (3 if x.requires_grad else 1) * 2 * x.numel() * weights.shape[1]


EXPERTS = Operator(_ours, _loop, _inputs, "{} experts, {} tokens, {} to {}", flops=_flops, precision="matmul")

CASES = [
    EXPERTS.small("grouped_mm-odd", 3, 37, 9, 21, dtypes=ALL_DTYPES),
    EXPERTS.aligned("grouped_mm-experts", 8, 2048, 256, 512, needs_tensor_cores=True),
    *EXPERTS.benchmarks("grouped_mm-8", 8, 4096, 512, 1024),
    *EXPERTS.benchmarks("grouped_mm-64", 64, 4096, 512, 256),
]
