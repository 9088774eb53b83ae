"""Takes the gradients of any number of sharded tables to the ranks that own their keys, in one message."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.shared.catalog import starts_of
from tilewright.kernels.tables import directories
from tilewright.runtime.torch_private import divide_all
from tilewright.tables.directory import UNKNOWN_ROW
from tilewright.tables.gradients import Claim, RowsOf
from tilewright.tables.grouping import parts_of, repeated, stable_order
from tilewright.tables.journal import run_together
from tilewright.tables.sharded.collectives import Part, swap_parts
from tilewright.tables.sharded.notices import Note, Notice
from tilewright.tables.sharded.ownership import owner_of
from tilewright.tables.sharded.shared_errors import failing_together
from tilewright.tables.sharded.wire import WORD, Layout, as_words, words_in_row
from tilewright.tables.store import Store
from tilewright.tables.tiers.tiered import TieredStore


class Parcel(NamedTuple):
    """The gradient of `keys[i]` is row `picks[i]` of `values`, which is contiguous."""

    table: int
    keys: Tensor
    values: Tensor
    picks: Tensor


class Outgoing:
    """This rank's parcels, packed on the device of the first."""

    def __init__(self, parcels: Sequence[Parcel], ranks: int) -> None:
        self.notes: list[dict[int, Note]] = [{} for _ in range(ranks)]
        device, parcels = parcels[0].keys.device, sorted(parcels, key=lambda parcel: parcel.table)
        tables = [parcel.table for parcel in parcels]
        keys, values, picks = ([each.to(device) for each in field] for field in list(zip(*parcels, strict=True))[1:])
        all_keys, count = torch.cat(keys), len(parcels)
        groups = repeated(range(0, count * ranks, ranks), list(map(len, keys)), all_keys) + owner_of(all_keys, ranks)
        order, counts = stable_order(groups.int()), torch.bincount(groups, minlength=count * ranks).cpu()
        layout = Layout(counts.view(count, ranks).t(), list(map(words_in_row, values)), all_keys.device)
        self.keys, self.by_rank, self.words_by_rank = layout.sent(all_keys[order]), layout.by_rank, layout.words_by_rank
        self.words = layout.pack(values, torch.cat(picks)[order])
        overflowed = _overflowed(tables, values)
        for notes, amounts in zip(self.notes, layout.counts.tolist(), strict=True):
            for table, amount in zip(tables, amounts, strict=True):
                # One more than the rows, since 0 says that this rank has no gradient for the table.
                notes[table] = Note(notes.get(table, Note(1)).amount + amount, table in overflowed)


def _overflowed(tables: Sequence[int], values: Sequence[Tensor]) -> set[int]:
    if torch.nn.utils.get_total_norm([each for each in values if each.numel()], torch.inf).isfinite():
        return set()
    return {table for table, each in zip(tables, values, strict=True) if not each.isfinite().all()}


def deliver(outgoing: Outgoing | None, notices: Sequence[Notice], stores: Mapping[int, Store], group: Any) -> None:
    """Collective. `stores` are those for which any rank has a gradient, by their ascending numbers."""
    notes = [[notice.note_on(number) for number in stores] for notice in notices]
    counts = torch.tensor([[max(note.amount - 1, 0) for note in each] for each in notes], device="cpu")
    matrices = [store.rows for store in stores.values()]
    layout = Layout(counts, list(map(words_in_row, matrices)), device := matrices[0].device)
    nothing = [(torch.empty(0, dtype=dtype, device=device), [0] * len(notices)) for dtype in (torch.int64, WORD)]
    own = nothing if outgoing is None else [(outgoing.keys, outgoing.by_rank), (outgoing.words, outgoing.words_by_rank)]
    expected = layout.by_rank, layout.words_by_rank
    keys, words = swap_parts([Part(x.to(device), sent, n) for (x, sent), n in zip(own, expected, strict=True)], group)
    sizes = zip(matrices, layout.by_entry, strict=True)
    values = [torch.empty(count, each.shape[1], dtype=each.dtype, device=device) for each, count in sizes]
    layout.unpack(words, layout.places(), as_words(values))
    divide_all(values, len(notices))
    overflowed = [any(note.overflowed for note in each) for each in zip(*notes, strict=True)]
    by_device: dict[torch.device, list[_Gradient]] = {}
    for each in zip(
        stores.values(), layout.received(keys).split_with_sizes(layout.by_entry), values, overflowed, strict=True
    ):
        by_device.setdefault(each[0].rows.device, []).append(_Gradient(*each))
    with torch.inference_mode(False), torch.enable_grad():
        for gradients in by_device.values():
            own_stores = [each.store for each in gradients]
            find = partial(run_together, [store.journal for store in own_stores], _by_row, gradients)
            torch.autograd.backward(*failing_together(find, own_stores, group))


class _Gradient(NamedTuple):
    store: Store
    keys: Tensor
    values: Tensor
    overflowed: bool


def _by_row(gradients: Sequence[_Gradient]) -> tuple[list[Tensor], list[Tensor]]:
    """The weights of tables on one device, and their sparse gradients."""
    stores, counts = [each.store for each in gradients], [len(each.keys) for each in gradients]
    keys = torch.cat([each.keys for each in gradients]).to(stores[0].rows.device)
    for store, own in zip(stores, keys.split_with_sizes(counts), strict=True):
        if isinstance(store, TieredStore):
            store.make_resident(own, None, admits=False)
    found = directories.search([store.directory for store in stores], keys, starts_of(counts))
    weights, grads = [], []
    for (store, own_keys, values, overflowed), rows in zip(gradients, parts_of(found, counts), strict=True):
        values = values.to(rows.device)
        if overflowed:
            # It shows on every rank, so that a loss scaler skips the step on all or none.
            rows = torch.cat([rows, rows.new_full((1, 1), UNKNOWN_ROW)], 1)
            values = torch.cat([values, values.new_full((1, values.shape[1]), torch.nan)])
        weights.append(weight := RowsOf.apply(store.weight, Claim.on(store, False), len(store.rows), False))
        if isinstance(store, TieredStore):
            store.hold(own_keys, weight)
        grads.append(torch.sparse_coo_tensor(rows, values, weight.shape, device=rows.device, check_invariants=False))
    return weights, grads
