"""Finds the rows of batches of keys, and in training counts the keys and admits new ones.

Any number of tables on one device take the same launches, sorts and reads.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.shared.catalog import sizes_of, starts_of
from tilewright.kernels.tables import directories
from tilewright.tables.directory import RESERVED_ROWS, UNKNOWN_ROW
from tilewright.tables.gradients import Claim, RowsOf
from tilewright.tables.grouping import Distinct, distinct_keys, end_to_end
from tilewright.tables.journal import Step, commit_together, outside_inference_mode
from tilewright.tables.protection import unprotected
from tilewright.tables.replay import Found, is_recomputing
from tilewright.tables.table import KeyedTable
from tilewright.tables.tiers.tiered import TieredStore


class Request(NamedTuple):
    """With `occurrences`, which all requests of a call have or none, each key is counted that many times."""

    table: KeyedTable
    keys: Tensor
    occurrences: Tensor | None = None


def locate(table: KeyedTable, keys: Tensor) -> tuple[Tensor, Tensor]:
    """The row of each key, and the weight to read those rows from, which must get a sparse gradient.

    Call this, and read the rows, within the journal's `run`.
    """
    store = table.store
    if table.training or table.hot_keys is not None:
        (found,) = locate_together([Request(table, keys)])
    else:
        found = Found(store.directory.find(keys, table.padding_key), True)
    with unprotected():
        if not (torch.is_grad_enabled() and table.weight.requires_grad):
            return found.rows, store.rows.data
    # A recomputation must save tensors of the same shapes, even if the table has grown since.
    last_row = (int(found.rows.max()) if keys.numel() else 0) if table.training else len(store.rows)
    claim = Claim.on(store, table.training and not is_recomputing())
    return found.rows, RowsOf.apply(store.weight, claim, max(last_row + 1, RESERVED_ROWS), found.has_unknown)


def locate_together(requests: Sequence[Request]) -> list[Found]:
    """What the requests would find one after another. Call this, and read the rows, within `run_together`."""
    found: dict[int, Found] = {}
    only_read, rounds, turns = [], list[list[int]](), dict[int, int]()
    recomputing = is_recomputing()
    if tiered := [request for request in requests if request.table.hot_keys is not None]:
        _make_resident(tiered)
    for number, (table, keys, _) in enumerate(requests):
        if table.training and recomputing and (recalled := table.store.recent.recall(keys)) is not None:
            found[number] = recalled
        elif recomputing or not table.training:
            only_read.append(number)
        else:
            # A key that a later request admits reads zeros in an earlier one.
            turn = turns[id(table)] = turns.get(id(table), -1) + 1 if table.min_count > 1 else 0
            if turn == len(rounds):
                rounds.append([])
            rounds[turn].append(number)
    for numbers in rounds:
        counted = outside_inference_mode(_count_and_admit, [requests[number] for number in numbers])
        for number, each in zip(numbers, counted, strict=True):
            found[number] = each
            requests[number].table.store.recent.remember(requests[number].keys, each)
    if only_read:
        rows = find_together([requests[number] for number in only_read])
        found.update((number, Found(each, True)) for number, each in zip(only_read, rows, strict=True))
    return [found[number] for number in range(len(requests))]


def find_together(requests: Sequence[Request]) -> list[Tensor]:
    """The rows of the keys. Nothing is counted."""
    tables, keys, _ = zip(*requests, strict=True)
    starts, padding_keys = starts_of(map(Tensor.numel, keys)), [table.padding_key for table in tables]
    rows = directories.search([table.store.directory for table in tables], end_to_end(keys), starts, padding_keys)
    return _shaped_like(keys, rows)


def _make_resident(requests: Sequence[Request]) -> None:
    by_table: dict[KeyedTable, list[Tensor]] = {}
    for table, keys, _ in requests:
        by_table.setdefault(table, []).append(keys)
    for table, batches in by_table.items():
        store = table.store
        assert isinstance(store, TieredStore)
        store.make_resident(end_to_end(batches), table.padding_key, admits=table.training and not is_recomputing())
        for keys in batches if is_recomputing() else ():
            store.recent.renumber(keys, store.directory.find(keys, table.padding_key))


def _shaped_like(keys: Sequence[Tensor], rows: Tensor) -> list[Tensor]:
    parts = rows.split_with_sizes(list(map(Tensor.numel, keys))) if len(keys) > 1 else [rows]
    return [part if like.ndim == 1 else part.view(like.shape) for part, like in zip(parts, keys, strict=True)]


def _count_and_admit(requests: Sequence[Request]) -> list[Found]:
    by_table: dict[KeyedTable, list[int]] = {}
    for number, request in enumerate(requests):
        by_table.setdefault(request.table, []).append(number)
    tables = sorted(by_table, key=lambda table: table.store.admission.kind)
    numbers = [number for table in tables for number in by_table[table]]
    given = [requests[number].keys for number in numbers]
    starts = starts_of([sum([requests[number].keys.numel() for number in by_table[table]]) for table in tables])
    keys, occurrences = end_to_end(given), None
    if requests[0].occurrences is not None:
        occurrences = end_to_end([requests[number].occurrences for number in numbers])  # type: ignore[misc]
    stores, padding_keys = [table.store for table in tables], [table.padding_key for table in tables]
    steps = [store.steps + 1 for store in stores]
    rows = directories.search([store.directory for store in stores], keys, starts, padding_keys, steps, occurrences)
    left_out: set[KeyedTable] = set()
    if len(positions := (rows == UNKNOWN_ROW).nonzero().view(-1)):
        groups = torch.bucketize(positions, positions.new_tensor(starts[1:]), right=True)
        seen = None if occurrences is None else occurrences[positions]
        absent, which = distinct_keys(keys[positions], groups, len(tables), seen)
        places, left_out = _admit(tables, absent, steps)
        rows.index_copy_(0, positions, places[which])
    found = dict(zip(numbers, _shaped_like(given, rows), strict=True))
    return [Found(found[number], request.table in left_out) for number, request in enumerate(requests)]


def _admit(tables: Sequence[KeyedTable], absent: Distinct, steps: list[int]) -> tuple[Tensor, set[KeyedTable]]:
    """The rows of the absent keys, and the tables in which some got none."""
    stores, counts = [table.store for table in tables], sizes_of(absent.starts)
    totals, counting = _totals(tables, absent, steps)
    is_admitted, admitted = None, counts
    if any(table.min_count > 1 for table in tables):
        is_admitted = totals >= absent.spread([table.min_count for table in tables])
        admitted = absent.tally(is_admitted)
    rooms = [store.with_room(n, store.directory, copy=False) for store, n in zip(stores, admitted, strict=True)]
    drafts, places = [draft for draft, _ in rooms], torch.cat([free for _, free in rooms])
    if is_admitted is not None:
        places = torch.full_like(absent.keys, UNKNOWN_ROW).masked_scatter_(is_admitted, places)

    def enter() -> None:
        for dtype in {draft.rows.dtype for draft in drafts}:
            chosen = [n for n, draft in enumerate(drafts) if draft.rows.dtype == dtype]
            seeds, stds = [stores[n].seed for n in chosen], [tables[n].init_std for n in chosen]
            spans = [(absent.starts[n], counts[n]) for n in chosen]
            directories.draw_first_rows([drafts[n].rows for n in chosen], seeds, stds, absent.keys, spans, places)
        directories.enter([draft.directory for draft in drafts], absent.keys, absent.starts, places, totals, steps)
        for store, draft in zip(stores, drafts, strict=True):
            store.install(*draft)

    commit_together([store.journal for store in stores], [enter, *counting])
    return places, {table for table, some, all_ in zip(tables, admitted, counts, strict=True) if some < all_}


def _totals(tables: Sequence[KeyedTable], absent: Distinct, steps: list[int]) -> tuple[Tensor, list[Step]]:
    """See `Admission.count_together`. The tables of each kind of admission are neighbours."""
    totals, counting, first = [], list[Step](), 0
    for _, members in itertools.groupby((table.store.admission for table in tables), type):
        stop = first + len(admissions := list(members))
        own_totals, own_steps = admissions[0].count_together(admissions, absent.part(first, stop), steps[first:stop])
        totals.append(own_totals)
        counting, first = counting + own_steps, stop
    return torch.cat(totals), counting
