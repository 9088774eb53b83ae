"""Matrix products. In a name, `n` is an operand stored row by row and `t` one stored transposed."""

from __future__ import annotations

from functools import partial

import torch

import tilewright as tw
from tilewright.bench.case import Case, Setup, Workload
from tilewright.bench.contenders import function_contenders

EVERY_LAYOUT = ("nn", "nt", "tn", "tt")
# A Linear layer uses these for its forward pass, its input gradient and its weight gradient.
LINEAR_LAYOUTS = ("nt", "nn", "tn")

# name: (M, N, K), layouts
PRODUCTS = {
    "1024": ((1024, 1024, 1024), EVERY_LAYOUT),
    "tall": ((16384, 128, 256), EVERY_LAYOUT),
    "few-rows": ((16, 4096, 1024), EVERY_LAYOUT),
    "one-row": ((1, 4096, 1024), ("nt",)),
    "mnist": ((64, 10, 18432), ("nt",)),
    "qkv": ((1024, 2304, 768), LINEAR_LAYOUTS),
    "mlp-up": ((1024, 3072, 768), LINEAR_LAYOUTS),
    "mlp-down": ((1024, 768, 3072), LINEAR_LAYOUTS),
    "4096": ((4096, 4096, 4096), ("nt",)),
}
# name: (batch, M, N, K), layout
BATCHED_PRODUCTS = {
    "scores": ((48, 256, 256, 64), "nt"),
    "values": ((48, 256, 64, 256), "nn"),
    "small": ((1024, 32, 32, 32), "nn"),
}


def _operand(setup: Setup, layout: str, batch: list[int], rows: int, columns: int) -> torch.Tensor:
    return setup.randn(*batch, columns, rows).mT if layout == "t" else setup.randn(*batch, rows, columns)


def product(sizes: tuple[int, ...], layout: str, setup: Setup) -> Workload:
    *batch, m, n, k = sizes
    a, b = _operand(setup, layout[0], batch, m, k), _operand(setup, layout[1], batch, k, n)
    ours, theirs = (tw.ops.bmm, torch.bmm) if batch else (tw.ops.matmul, torch.matmul)
    return Workload(function_contenders(ours, theirs, [a, b]), flops=2 * a.numel() * n)


def _case(name: str, sizes: tuple[int, ...], layout: str) -> Case:
    *batch, m, n, k = sizes
    summary = f"({m} x {k}) by ({k} x {n})" + "".join(f", {count} times" for count in batch)
    return Case(f"gemm-{name}-{layout}", summary, partial(product, sizes, layout))


CASES = [
    *(_case(name, sizes, layout) for name, (sizes, layouts) in PRODUCTS.items() for layout in layouts),
    *(_case(f"bmm-{name}", sizes, layout) for name, (sizes, layout) in BATCHED_PRODUCTS.items()),
]
