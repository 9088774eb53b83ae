"""Matrix products."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tilewright import ops
from tilewright.verify.case import ALL_DTYPES, BFLOAT16, FLOAT32, Case, Maker, Size

_case = partial(Case, precision="matmul")
_aligned = partial(_case, size=Size.ALIGNED, dtypes=BFLOAT16, needs_tensor_cores=True)


def _matrices(layout: str, m: int, n: int, k: int, make: Maker) -> list[torch.Tensor]:
    shapes = zip(layout, ((m, k), (k, n)), strict=True)
    return [make.randn(*shape) if order == "n" else make.randn(*shape[::-1]).t() for order, shape in shapes]


def _layer(sizes: tuple[int, ...], make: Maker) -> list[torch.Tensor]:
    rows, inputs, outputs = sizes
    return [make.randn(rows, inputs), make.randn(outputs, inputs) / inputs**0.5, make.randn(outputs)]


def _matmul(name: str, layout: str, m: int, n: int, k: int, build: Any = _aligned, **options: Any) -> Case:
    return build(f"matmul-{name}", ops.matmul, torch.matmul, partial(_matrices, layout, m, n, k), **options)


def _linear_gelu(name: str, *sizes: int, build: Any = _aligned, **options: Any) -> Case:
    ours = partial(ops.linear, activation="gelu")
    return build(f"linear-{name}", ours, lambda *x: F.gelu(F.linear(*x)), partial(_layer, sizes), **options)


CASES = [
    # Enough of the largest tiles to fill the largest card.
    *(_matmul(f"large-{layout}", layout, 4096, 2560, 128, derivatives=0) for layout in ("nn", "nt", "tn")),
    _matmul("large-float16", "nt", 4096, 2560, 128, derivatives=0, dtypes=(torch.float16,)),
    _matmul("medium", "nt", 512, 384, 256, dtypes=(torch.bfloat16, torch.float32)),
    _matmul("multiples-of-8", "nt", 200, 1000, 520),
    _matmul("few-rows", "nt", 16, 1024, 2048),
    _matmul("split", "tn", 64, 128, 4096, derivatives=0),
    _matmul("float64", "nt", 256, 256, 256, derivatives=0, dtypes=(torch.float64,)),
    _matmul("tf32", "nt", 4096, 4096, 1024, derivatives=0, dtypes=FLOAT32, allows_tf32=True, compile_only=True),
    _matmul("64-bit", "nt", 2**17, 2**14 + 256, 256, derivatives=0, compile_only=True),
    _matmul("odd", "tn", 1001, 1703, 75, _case, size=Size.UNALIGNED, dtypes=BFLOAT16, derivatives=0),
    _matmul("tiny", "nn", 4, 3, 8, _case, dtypes=ALL_DTYPES),
    _matmul("one-by-one", "nn", 1, 1, 1, _case, derivatives=0),
    _matmul("long", "nt", 5, 9, 700, _case, derivatives=0),
    _matmul("one-row", "nt", 1, 21, 1100, _case, derivatives=0),
    _linear_gelu("gelu", 4096, 128, 2560),
    _linear_gelu("gelu-odd", 19, 35, 21, build=_case, derivatives=2),
    _linear_gelu("small", 24, 40, 72, build=_case, derivatives=0),
    _aligned(
        "bmm-attention",
        ops.bmm,
        torch.bmm,
        lambda make: [make.randn(48, 256, 64), make.randn(48, 256, 64).mT],
        derivatives=0,
    ),
    _case("bmm-many", ops.bmm, torch.bmm, lambda make: [make.randn(65536, 2, 2)] * 2, Size.UNALIGNED, derivatives=0),
    _case(
        "addmm-scaled",
        partial(ops.addmm, alpha=0.5, beta=-2),
        partial(torch.addmm, alpha=0.5, beta=-2),
        lambda make: [make.randn(17, 19), *_matrices("nn", 17, 19, 21, make)],
    ),
]
