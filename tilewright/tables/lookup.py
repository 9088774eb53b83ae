"""Finds the rows of a batch of keys, and in training counts the keys and admits new ones."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.ops.hashing import initial_rows
from tilewright.tables.directory import RESERVED_ROWS, UNKNOWN_ROW
from tilewright.tables.gradients import RowsOf
from tilewright.tables.journal import outside_inference_mode
from tilewright.tables.protection import unprotected
from tilewright.tables.replay import Found, is_recomputing
from tilewright.tables.table import KeyedTable
from tilewright.tables.tiered import TieredStore


def locate(table: KeyedTable, keys: Tensor, occurrences: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The row of each key, and the weight to read those rows from, which must get a sparse gradient.

    Call this, and read the rows, within the journal's `run`. With `occurrences`, each key is counted that many times.
    """
    store = table.store
    if isinstance(store, TieredStore):
        store.make_resident(keys, table.padding_key, admits=table.training)
    found = store.recent.recall(keys) if table.training and is_recomputing() else None
    if found is None and (not table.training or is_recomputing()):
        found = Found(store.directory.find(keys, table.padding_key), True)
    elif found is None:
        found = outside_inference_mode(_count_and_admit, table, keys, occurrences)
        store.recent.remember(keys, found)
    with unprotected():
        if not (torch.is_grad_enabled() and table.weight.requires_grad):
            return found.rows, store.rows.data
    # A recomputation must save tensors of the same shapes, even if the table has grown since.
    last_row = (int(found.rows.max()) if keys.numel() else 0) if table.training else len(store.rows)
    count, was_counted = max(last_row + 1, RESERVED_ROWS), table.training and not is_recomputing()
    return found.rows, RowsOf.apply(store.weight, store, count, found.has_unknown, was_counted)


def serve(table: KeyedTable, keys: Tensor, occurrences: Tensor) -> list[Tensor]:
    """What a shard answers to other ranks: the row numbers of the keys, and a copy of those rows."""

    def read() -> list[Tensor]:
        rows, weight = locate(table, keys, occurrences)
        return [rows, weight.index_select(0, rows)]

    return table.store.journal.run(read)


def _count_and_admit(table: KeyedTable, keys: Tensor, occurrences: Tensor | None) -> Found:
    store, step = table.store, table.store.steps + 1
    rows = store.directory.touch(keys, occurrences, step, table.padding_key)
    positions = (rows.view(-1) == UNKNOWN_ROW).nonzero().view(-1)
    if not len(positions):
        return Found(rows, False)
    absent, which, seen = keys.reshape(-1)[positions].unique(return_inverse=True, return_counts=True)
    if occurrences is not None:
        seen = torch.zeros_like(seen).index_add_(0, which, occurrences.reshape(-1)[positions])
    totals, counting = store.admission.count(absent, seen, step)
    is_admitted = totals >= table.min_count
    admitted, places = absent[is_admitted], torch.full_like(absent, UNKNOWN_ROW)
    values = initial_rows(admitted, table.embedding_dim, store.seed, table.init_std, store.rows.dtype)
    places[is_admitted] = store.add(admitted, values, totals[is_admitted], step, counting)
    rows.view(-1)[positions] = places[which]
    return Found(rows, len(admitted) < len(absent))
