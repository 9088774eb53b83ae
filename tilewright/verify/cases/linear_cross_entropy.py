"""A linear layer with its cross entropy."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from tilewright import ops
from tilewright.ops.linear_cross_entropy_options import Options
from tilewright.verify.case import BFLOAT16, Case, Maker, Size


def _fused(chunk_rows: int, x: Tensor, matrix: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    return ops.linear_cross_entropy(x, matrix, labels, linear_bias=bias, options=Options(batch_chunk_size=chunk_rows))


def _apart(x: Tensor, matrix: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, matrix, bias), labels)


def _case(name: str, rows: int, features: int, classes: int, **options: Any) -> Case:
    def inputs(make: Maker) -> list[Tensor]:
        layer = make.randn(rows, features), make.randn(classes, features) / 4, make.randn(classes)
        return [*layer, make.randint(classes, rows)]

    return Case(
        f"linear_cross_entropy-{name}", partial(_fused, rows // 2), _apart, inputs, precision="matmul", **options
    )


CASES = [
    _case("odd", 38, 9, 33),
    _case("vocabulary", 256, 128, 4096, size=Size.ALIGNED, dtypes=BFLOAT16),
]
