"""Lookups and bags."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from tilewright import ops
from tilewright.verify.case import BFLOAT16, Case, Maker, Size

_ALIGNED: dict[str, Any] = {"size": Size.ALIGNED, "dtypes": BFLOAT16}
_LARGE_TABLE, _SMALL_TABLE = (16384, 64), (11, 20)
# Bags that are empty, short, and long enough to be split.
_LARGE_BAGS, _SMALL_BAGS = [0, *[16] * 448, 1024], [0, 3, 1, 0, 530, 9]


def _lookup(name: str, table: tuple[int, int], count: int, settings: dict[str, Any], **options: Any) -> Case:
    def inputs(make: Maker) -> list[torch.Tensor]:
        return [make.randint(table[0], count), make.randn(*table)]

    def lookup(function: Any, ids: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return function(ids, weight.clone() if "max_norm" in settings else weight, **settings)

    return Case(f"embedding-{name}", partial(lookup, ops.embedding), partial(lookup, F.embedding), inputs, **options)


def _bag(name: str, table: tuple[int, int], lengths: list[int], mode: str, **options: Any) -> Case:
    """A sum is weighted."""

    def inputs(make: Maker) -> list[torch.Tensor]:
        offsets = torch.tensor([0, *lengths[:-1]], device=make.device).cumsum(0)
        sample_weights = [make.randn(sum(lengths))] if mode == "sum" else []
        return [make.randint(table[0], sum(lengths)), make.randn(*table), offsets, *sample_weights]

    def bag(function: Any, ids: Any, weight: Any, offsets: Any, sample_weights: Any = None) -> torch.Tensor:
        return function(ids, weight, offsets, mode=mode, per_sample_weights=sample_weights, padding_idx=2)

    return Case(
        f"embedding_bag-{name}", partial(bag, ops.embedding_bag), partial(bag, F.embedding_bag), inputs, **options
    )


CASES = [
    _lookup("rows", _LARGE_TABLE, 8192, {"max_norm": 8.0}, **_ALIGNED),
    _lookup("odd", _SMALL_TABLE, 37, {"padding_idx": 2, "max_norm": 4.5, "scale_grad_by_freq": True}),
    _bag("weighted", _LARGE_TABLE, _LARGE_BAGS, "sum", **_ALIGNED),
    _bag("max", _LARGE_TABLE, _LARGE_BAGS, "max", **_ALIGNED),
    _bag("odd-weighted", _SMALL_TABLE, _SMALL_BAGS, "sum"),
    _bag("odd-mean", _SMALL_TABLE, _SMALL_BAGS, "mean"),
    _bag("odd-max", _SMALL_TABLE, _SMALL_BAGS, "max"),
]
