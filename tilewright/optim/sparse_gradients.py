"""Sparse gradients as ids and rows, and what the ranks that share a table must agree on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from tilewright.tables.collectives import largest_of_ranks
from tilewright.tables.table import KeyedTable


class Gradient(IntEnum):
    """How much of a gradient a parameter has."""

    MISSING = 0
    EMPTY = 1
    PRESENT = 2

    @classmethod
    def of(cls, param: Tensor) -> Gradient:
        grad = param.grad
        return cls.MISSING if grad is None else cls.EMPTY if grad.is_sparse and not grad._nnz() else cls.PRESENT


def check_layout(caller: str, grad: Tensor) -> None:
    if grad.layout not in (torch.strided, torch.sparse_coo):
        raise RuntimeError(f"{caller} takes dense and sparse COO gradients, not {grad.layout}")


def ids_and_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Uncoalesced. Several sparse dimensions are numbered as one, and an index outside its own gives the id -1."""
    indices, rows = grad._indices(), grad._values()
    if len(indices) == 1:
        return indices[0], rows
    ids = indices.new_zeros(len(rows))
    for size, index in zip(grad.shape, indices, strict=False):
        ids = torch.where((ids >= 0) & (index >= 0) & (index < size), ids * size + index, -1)
    return ids, rows


def agree_across_shards(
    params: Sequence[Tensor], tables: Mapping[int, KeyedTable], overflowed: bool
) -> tuple[dict[int, Gradient], bool]:
    """The most that any rank has of each sharded table's gradient, by `id(param)`, and whether any rank overflowed."""
    by_group: dict[Any, list[Tensor]] = {}
    for param in params:
        if (group := shard_group_of(param, tables)) is not None:
            by_group.setdefault(group, []).append(param)
    agreed = {}
    for group, members in by_group.items():
        votes = torch.tensor([int(overflowed), *map(int, map(Gradient.of, members))], device=members[0].device)
        overflowed, *found = largest_of_ranks(votes, group).tolist()
        agreed.update({id(param): Gradient(most) for param, most in zip(members, found, strict=True)})
    return agreed, bool(overflowed)


def shard_group_of(param: Tensor, tables: Mapping[int, KeyedTable]) -> Any:
    table = tables.get(id(param))
    return None if table is None else table.shard_group
