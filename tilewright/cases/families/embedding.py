"""Lookups and bags."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import ops
from tilewright.cases.declaration import Operator
from tilewright.cases.maker import Maker
from tilewright.cases.workload import Function


def _ids(make: Maker, count: int, table: tuple[int, int]) -> list[Tensor]:
    return [make.randint(table[0], count), make.randn(*table)]


def _bags(make: Maker, lengths: list[int], table: tuple[int, int], weighted: bool = False) -> list[Any]:
    offsets = torch.tensor([0, *lengths[:-1]], device=make.device).cumsum(0)
    return [*_ids(make, sum(lengths), table), offsets, make.randn(sum(lengths)) if weighted else None]


def _uneven_bags(make: Maker, count: int, table: tuple[int, int], bags: int) -> list[Tensor]:
    offsets = make.randint(count, bags).sort().values
    offsets[0] = 0
    return [*_ids(make, count, table), offsets]


def _bytes(ids: Tensor, weight: Tensor, offsets: Tensor | None = None, **_: Any) -> int:
    outputs = ids if offsets is None else offsets
    return (2 if weight.requires_grad else 1) * (len(ids) + len(outputs)) * weight[0].nbytes


def _on_a_copy(function: Function, ids: Tensor, weight: Tensor, **settings: Any) -> Tensor:
    """`max_norm` writes to the table."""
    return function(ids, weight.clone(), **settings)


def _padded(function: Function, ids: Tensor, weight: Tensor, offsets: Tensor, scales: Any, **settings: Any) -> Tensor:
    return function(ids, weight, offsets, per_sample_weights=scales, padding_idx=2, **settings)


SPARSE = Operator(ops.embedding, F.embedding, _ids, "{} ids into {}", bytes_moved=_bytes).using(sparse=True)
RENORMED = Operator(partial(_on_a_copy, ops.embedding), partial(_on_a_copy, F.embedding), _ids)
BAG = Operator(partial(_padded, ops.embedding_bag), partial(_padded, F.embedding_bag), _bags)
UNEVEN = Operator(ops.embedding_bag, F.embedding_bag, _uneven_bags, "{} ids into {}, in {} bags", bytes_moved=_bytes)
_SMALL, _LARGE, _HUGE = (11, 20), (16384, 64), (1_000_000, 64)
# Bags that are empty, short, and long enough to be split.
_FEW_BAGS, _MANY_BAGS = [0, 3, 1, 0, 530, 9], [0, *[16] * 448, 1024]
_SPARSE_GRADIENT: dict[str, Any] = {"reads_values": True, "is_traceable": False}

CASES = [
    RENORMED.using(padding_idx=2, max_norm=4.5, scale_grad_by_freq=True).small("embedding-odd", 37, _SMALL),
    SPARSE.small("embedding-odd-sparse", 37, _SMALL, **_SPARSE_GRADIENT),
    BAG.using(mode="sum").small("embedding_bag-odd-weighted", _FEW_BAGS, _SMALL, True),
    BAG.using(mode="mean").small("embedding_bag-odd-mean", _FEW_BAGS, _SMALL),
    BAG.using(mode="max").small("embedding_bag-odd-max", _FEW_BAGS, _SMALL),
    BAG.using(mode="mean", sparse=True).small("embedding_bag-odd-sparse", _FEW_BAGS, _SMALL, **_SPARSE_GRADIENT),
    RENORMED.using(max_norm=8.0).aligned("embedding-rows", 8192, _LARGE),
    BAG.using(mode="sum").aligned("embedding_bag-weighted", _MANY_BAGS, _LARGE, True),
    BAG.using(mode="max").aligned("embedding_bag-max", _MANY_BAGS, _LARGE),
    *SPARSE.benchmarks("embedding-rows", 65_536, _HUGE),
    *UNEVEN.using(mode="sum", sparse=True).benchmarks("embedding-bag-sum", 65_536, _HUGE, 4096),
    # PyTorch has no sparse gradient for a maximum.
    UNEVEN.using(mode="max").benchmark("embedding-bag-max-fwd", 65_536, _HUGE, 4096),
]
