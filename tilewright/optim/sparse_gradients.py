"""Sparse gradients as ids and rows, and what the ranks that share a table must agree on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.tables.protection import unprotected
from tilewright.tables.sharded.notices import Note, Purpose
from tilewright.tables.sharded.shard import Shard, by_exchange
from tilewright.tables.table import KeyedTable
from tilewright.tables.watchers import refuse_gradients_that_stayed_scaled


class Gradient(IntEnum):
    """How much of a gradient a parameter has."""

    MISSING = 0
    EMPTY = 1
    PRESENT = 2

    @classmethod
    def of(cls, grad: Tensor | None) -> Gradient:
        return cls.MISSING if grad is None else cls.EMPTY if grad.is_sparse and not grad._nnz() else cls.PRESENT


def check_layout(caller: str, grad: Tensor) -> None:
    if grad.layout not in (torch.strided, torch.sparse_coo):
        raise RuntimeError(f"{caller} takes dense and sparse COO gradients, not {grad.layout}")


def ids_and_rows(grad: Tensor) -> tuple[Tensor, Tensor]:
    """Uncoalesced. Several sparse dimensions are numbered as one, and an index outside its own gives the id -1."""
    indices, rows = grad._indices(), grad._values()
    if indices.shape[0] == 1:
        return indices.squeeze(0), rows
    ids = indices.new_zeros(len(rows))
    for size, index in zip(grad.shape, indices, strict=False):
        ids = torch.where((ids >= 0) & (index >= 0) & (index < size), ids * size + index, -1)
    return ids, rows


def agree_across_shards(
    optimizer: torch.optim.Optimizer, params: Sequence[Tensor], tables: Mapping[int, KeyedTable], overflowed: bool
) -> tuple[dict[int, Gradient], bool]:
    """The most that any rank has of each sharded table's gradient, by `id(param)`, and whether any rank overflowed."""
    shards = [table.shard for param in params if (table := tables.get(id(param))) is not None and table.shard]
    agreed = {}
    for members in by_exchange(shards):
        notices = members[0].meet(Purpose.OPTIMIZER_STEP, notes=partial(_votes, members, overflowed))
        for shard in members:
            notes = [notice.note_on(shard.number) for notice in notices]
            agreed[id(shard.store.weight)] = Gradient(max(note.amount for note in notes))
            overflowed = overflowed or any(note.overflowed for note in notes)
    refuse_gradients_that_stayed_scaled(optimizer, shards)
    return agreed, overflowed


def _votes(shards: Sequence[Shard], overflowed: bool) -> dict[int, Note]:
    with unprotected():
        return {shard.number: Note(Gradient.of(shard.store.weight.grad), overflowed) for shard in shards}


def shard_group_of(param: Tensor, tables: Mapping[int, KeyedTable]) -> Any:
    table = tables.get(id(param))
    return None if table is None else table.shard_group
