"""What it costs to store a product's operands in 16 bits."""

from __future__ import annotations

from functools import partial

import torch

import tilewright as tw
from tilewright.cases.declaration import benchmark
from tilewright.cases.maker import Maker
from tilewright.cases.workload import EAGER, OURS, Contender, Workload

SIDE = 1024


def product(dtype: torch.dtype, make: Maker) -> Workload:
    a, b = (make.randn(SIDE, SIDE).to(dtype) for _ in range(2))
    wide_a, wide_b = a.float(), b.float()
    contenders = [
        # Only the check iterates, so widening is not timed.
        Contender(OURS, lambda: lambda: map(torch.Tensor.float, [tw.ops.matmul(a, b.T)])),
        Contender("float32", lambda: lambda: (tw.ops.matmul(wide_a, wide_b.T),)),
        Contender(EAGER, lambda: lambda: (wide_a @ wide_b.T,), "float32"),
        Contender(EAGER, lambda: lambda: map(torch.Tensor.float, [a @ b.T])),
    ]
    if dtype == torch.float16 and make.device.type == "cpu":
        # Without instructions for it, PyTorch takes many seconds.
        contenders.pop()
    return Workload(contenders, flops=2 * SIDE**3, precision=dtype)


CASES = [
    benchmark(f"gemm16-{name}", f"gemm-{SIDE}-nt in {name}, against float32", partial(product, getattr(torch, name)))
    for name in ("bfloat16", "float16")
]
