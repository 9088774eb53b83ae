"""Matrix products of (M x K) by (K x N). In a layout, `n` is an operand stored row by row and `t` a transposed one."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from tilewright import ops
from tilewright.cases import onednn
from tilewright.cases.case import ALL_DTYPES, BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tilewright.cases.declaration import Operator, tensors
from tilewright.cases.maker import Maker


def _operands(make: Maker, layout: str, m: int, n: int, k: int, *batch: int) -> list[Tensor]:
    shapes = zip(layout, ((m, k), (k, n)), strict=True)
    return [
        make.randn(*batch, *shape) if order == "n" else make.randn(*batch, *shape[::-1]).mT for order, shape in shapes
    ]


def _flops(a: Tensor, b: Tensor) -> int:
    return (1 + a.requires_grad + b.requires_grad) * 2 * a.numel() * b.shape[-1]


_SUMMARY = "({1} x {3}) by ({3} x {2})"
MATMUL = Operator(ops.matmul, torch.matmul, _operands, _SUMMARY, flops=_flops, precision="matmul", onednn=onednn.matmul)
BMM = Operator(ops.bmm, torch.bmm, _operands, _SUMMARY + ", {4} times", flops=_flops, precision="matmul")
ADDMM = Operator(ops.addmm, torch.addmm, tensors, precision="matmul")
_both_passes = partial(MATMUL.aligned, needs_tensor_cores=True)
_forward = partial(_both_passes, derivatives=0)

_EVERY_LAYOUT = ("nn", "nt", "tn", "tt")
# A Linear layer uses these for its forward pass, its input gradient and its weight gradient.
_LINEAR_LAYOUTS = ("nt", "nn", "tn")
_TIMED = {
    "1024": ((1024, 1024, 1024), _EVERY_LAYOUT),
    "tall": ((16384, 128, 256), _EVERY_LAYOUT),
    "few-rows": ((16, 4096, 1024), _EVERY_LAYOUT),
    "one-row": ((1, 4096, 1024), ("nt",)),
    "mnist": ((64, 10, 18432), ("nt",)),
    "qkv": ((1024, 2304, 768), _LINEAR_LAYOUTS),
    "mlp-up": ((1024, 3072, 768), _LINEAR_LAYOUTS),
    "mlp-down": ((1024, 768, 3072), _LINEAR_LAYOUTS),
    "4096": ((4096, 4096, 4096), ("nt",)),
}

CASES = [
    MATMUL.small("matmul-tiny", "nn", 4, 3, 8, dtypes=ALL_DTYPES),
    MATMUL.small("matmul-one-by-one", "nn", 1, 1, 1, derivatives=0),
    MATMUL.small("matmul-long", "nt", 5, 9, 700, derivatives=0),
    MATMUL.small("matmul-one-row", "nt", 1, 21, 1100, derivatives=0),
    ADDMM.using(alpha=0.5, beta=-2).small("addmm-scaled", (17, 19), (17, 21), (21, 19)),
    # Enough of the largest tiles to fill the largest card.
    *(_forward(f"matmul-large-{layout}", layout, 4096, 2560, 128) for layout in ("nn", "nt", "tn")),
    _forward("matmul-large-float16", "nt", 4096, 2560, 128, dtypes=FLOAT16),
    _both_passes("matmul-medium", "nt", 512, 384, 256, dtypes=BFLOAT16 + FLOAT32),
    _both_passes("matmul-multiples-of-8", "nt", 200, 1000, 520),
    _both_passes("matmul-few-rows", "nt", 16, 1024, 2048),
    _forward("matmul-split", "tn", 64, 128, 4096),
    _forward("matmul-float64", "nt", 256, 256, 256, dtypes=FLOAT64),
    _forward("matmul-tf32", "nt", 4096, 4096, 1024, dtypes=FLOAT32, allows_tf32=True, compile_only=True),
    _forward("matmul-64-bit", "nt", 2**17, 2**14 + 256, 256, compile_only=True),
    BMM.aligned("bmm-attention", "nt", 256, 256, 64, 48, derivatives=0, needs_tensor_cores=True),
    MATMUL.unaligned("matmul-odd", "tn", 1001, 1703, 75, dtypes=BFLOAT16, derivatives=0),
    BMM.unaligned("bmm-many", "nn", 2, 2, 2, 65536, derivatives=0),
    *(
        MATMUL.benchmark(f"gemm-{name}-{layout}", layout, *sizes)
        for name, (sizes, layouts) in _TIMED.items()
        for layout in layouts
    ),
    BMM.benchmark("gemm-bmm-scores-nt", "nt", 256, 256, 64, 48),
    BMM.benchmark("gemm-bmm-values-nn", "nn", 256, 64, 256, 48),
    BMM.benchmark("gemm-bmm-small-nn", "nn", 32, 32, 32, 1024),
]
