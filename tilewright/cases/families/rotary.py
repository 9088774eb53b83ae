"""Rotary position embedding."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright import ops
from tilewright.cases.case import ALL_DTYPES
from tilewright.cases.declaration import Operator, passes
from tilewright.cases.maker import Maker


def plain_rotary(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """As Hugging Face's models spell it."""
    if cos.shape[-1] < x.shape[-1]:
        cos, sin = (
            each.repeat_interleave(2, -1) if interleaved else torch.cat([each, each], -1) for each in (cos, sin)
        )
    if (width := cos.shape[-1]) < x.shape[-1]:
        return torch.cat([plain_rotary(x[..., :width], cos, sin, interleaved), x[..., width:]], -1)
    if interleaved:
        turned = torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)
    else:
        turned = torch.cat([-x[..., width // 2 :], x[..., : width // 2]], -1)
    return (x * cos + turned * sin).to(x.dtype)


def _inputs(make: Maker, shape: tuple[int, int, int, int], angles: int) -> list[Any]:
    """Each token's heads lie side by side, as a projection leaves them."""
    batch, heads, length, width = shape
    return [make.randn(batch, length, heads, width).transpose(1, 2), *(make.randn(length, angles) for _ in range(2))]


ROTARY = Operator(ops.rotary_embedding, plain_rotary, _inputs, "{} by {} angles", bytes_moved=passes(2, 4))
_TABLES = [1, 2]

CASES = [
    ROTARY.small("rotary_embedding-odd", (2, 3, 5, 6), 6, dtypes=ALL_DTYPES, derivatives=2),
    ROTARY.using(interleaved=True).small("rotary_embedding-odd-interleaved", (2, 1, 5, 7), 2),
    ROTARY.aligned("rotary_embedding-halves", (2, 8, 512, 64), 32, constants=_TABLES),
    *ROTARY.benchmarks("rotary-halves", (4, 16, 1024, 64), 64, constants=_TABLES),
    *ROTARY.using(interleaved=True).benchmarks("rotary-interleaved", (4, 16, 1024, 64), 32, constants=_TABLES),
]
