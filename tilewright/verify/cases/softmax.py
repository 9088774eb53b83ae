"""Softmax and cross-entropy."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tilewright import ops
from tilewright.verify.case import ALL_DTYPES, BFLOAT16, Case, Maker, Size

_ALIGNED: dict[str, Any] = {"size": Size.ALIGNED, "dtypes": BFLOAT16}


def _softmax(function: str, name: str, shape: tuple[int, ...], dim: int, **options: Any) -> Case:
    ours, theirs = (partial(getattr(module, function), dim=dim) for module in (ops, F))
    return Case(f"{function}-{name}", ours, theirs, lambda make: [make.randn(*shape)], **options)


def _loss(name: str, shape: tuple[int, ...], settings: dict[str, Any], soft: bool = False, **options: Any) -> Case:
    def inputs(make: Maker) -> list[torch.Tensor]:
        return [make.randn(*shape), make.randn(*shape).abs() if soft else make.randint(shape[1], shape[0], *shape[2:])]

    def loss(function: Any, logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        weight = (torch.arange(shape[1], device=logits.device) % 4 + 1).to(logits.dtype) if settings else None
        return function(logits, target, weight, **settings)

    return Case(
        f"cross_entropy-{name}", partial(loss, ops.cross_entropy), partial(loss, F.cross_entropy), inputs, **options
    )


CASES = [
    _softmax("softmax", "rows", (1024, 1024), 1, size=Size.ALIGNED, dtypes=(torch.float32, torch.bfloat16)),
    _softmax("softmax", "narrow", (16384, 64), 1, **_ALIGNED),
    _softmax("softmax", "widest", (64, 16384), 1, **_ALIGNED),
    _softmax("softmax", "channels", (8, 64, 1024), 1, **_ALIGNED),
    _softmax("log_softmax", "vocabulary", (16, 65536), 1, **_ALIGNED),
    _softmax("log_softmax", "odd-long", (2, 131073), 1, size=Size.UNALIGNED),
    _softmax("softmax", "odd", (7, 33), 1, dtypes=ALL_DTYPES),
    _softmax("log_softmax", "odd-middle", (3, 5, 7), 1),
    _loss("classes", (1024, 1024), {}, **_ALIGNED),
    _loss("vocabulary", (32, 50304), {}, **_ALIGNED),
    _loss("probabilities", (1024, 1024), {}, soft=True, **_ALIGNED),
    _loss("odd", (64, 10), {}, dtypes=ALL_DTYPES),
    _loss("odd-rows", (601, 5), {}),
    _loss("odd-pixels", (3, 5, 7, 2), {"label_smoothing": 0.1, "ignore_index": 2, "reduction": "none"}),
    _loss("odd-probabilities", (9, 33), {"label_smoothing": 0.1, "reduction": "sum"}, soft=True),
]
