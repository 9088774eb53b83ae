"""Describes this rank's part of a live table. Without a snapshot, its rows are read only as they are written."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tilewright.checkpoint.boxes import Shape
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.tables.encodings import encoded
from tilewright.checkpoint.tables.entries import BLOOM, ROWS, USAGE, WAITING, Facts, Keyed, Part, Table
from tilewright.checkpoint.tables.extending import changed
from tilewright.checkpoint.tables.rows import Layer, Rows, RowType, search
from tilewright.checkpoint.tables.tracking import Sheets, Tracker
from tilewright.tables.changes import Mark
from tilewright.tables.directory import COUNT, LAST_USED
from tilewright.tables.listing import Listing
from tilewright.tables.state import SCALARS, problem_with
from tilewright.tables.table import KeyedTable

_WEIGHT = "weight"


class TableCapture:
    """The table as it is now, whatever other threads do to it later. One that would not load is refused.

    If the `tracker`'s folder still holds this table's last save there, only the keys that may have changed are listed.
    An export for serving may have an `encoding`.
    """

    def __init__(
        self,
        key: str,
        table: KeyedTable,
        tracker: Tracker | None = None,
        *,
        snapshot: bool = False,
        with_moments: bool = False,
        encoding: torch.dtype | None = None,
    ) -> None:
        if table.weight.is_meta:
            raise CheckpointError(f"{key!r} is on the meta device, and has no values to save")
        self._key, self._store, self._placement = key, table.store, table.placement
        self._snapshot, self._encoding = snapshot, encoding
        # Ranks that each hold the whole table compare all of it with one another.
        self._tracker = tracker if tracker and tracker.ranks == self._placement.ranks else None
        self._stored: Mapping[str, Sheets] = {}
        table.store.change(self._take, table, with_moments)
        if problem := self._problem(table):
            raise CheckpointError(f"The table {key!r} was not saved, since it would not load: {problem}")

    def table(self) -> Table:
        facts, waiting, rows = self._facts, self._waiting, self._rows(_WEIGHT)
        sheets = {ROWS: self._layers(_WEIGHT, ROWS, rows)}
        sheets[USAGE] = self._layers(_WEIGHT, USAGE, Rows.of(self._listing.keys, self._listing.usage))
        if "waiting_keys" in waiting:
            usage = torch.stack([waiting["waiting_counts"], waiting["waiting_last_used"]], 1)
            sheets[WAITING] = [Rows.of(waiting["waiting_keys"], usage.cpu()).layer()]
        if "bloom_counters" in waiting:
            counters = waiting["bloom_counters"].cpu()
            in_use = counters.nonzero().view(-1)
            sheets[BLOOM] = [Rows.of(in_use, counters, in_use).layer()]
            facts = facts._replace(bloom_size=len(counters), bloom_hashes=int(waiting["bloom_hashes"]))
        self._track(_WEIGHT, table := Table(rows.row, self._parts(sheets), lambda: facts))
        return table

    def moments(self) -> dict[str, Keyed]:
        return {name: self._keyed(name, self._rows(name)) for name in self._listing.sources[0] if name != _WEIGHT}

    def served(self) -> Keyed:
        return self._keyed(_WEIGHT, encoded(self._key, self._rows(_WEIGHT), self._encoding, self._allocate))

    def _take(self, table: KeyedTable, with_moments: bool) -> None:
        store, tiers = self._store, self._store.tiers(lent=True)
        place = self._tracker and (self._tracker.folder, self._encoding)
        # The mark is used up, so after a save that fails, the next one compares everything.
        earlier = store.changes.marks.pop(place, None)
        # Another process may write to shared rows unseen.
        if earlier and self._tracker and not (store.rows.is_cpu and store.rows.is_shared()):
            names = tiers[0].tensors if with_moments else [_WEIGHT]
            found = {name: self._tracker.stored(earlier.receipts.get(name)) for name in names}
            if None not in found.values():
                self._stored = {name: sheets for name, sheets in found.items() if sheets is not None}
        if earlier and self._stored:
            self._list_changes(table, earlier)
        else:
            self._listing = Listing.of(tiers).on_cpu()
        self._length, self._facts = store.key_count(), Facts(store.seed, store.steps)
        self._waiting = store.admission.state()
        self._mark = Mark(store.steps, self._length, bool((self._listing.usage[:, LAST_USED] > store.steps).any()))
        if self._tracker:
            store.changes.add(place, self._mark)

    def _list_changes(self, table: KeyedTable, earlier: Mark) -> None:
        store, noted = self._store, earlier.noted()
        # The padding key is sought so that a row for it is refused.
        sought = noted if table.padding_key is None else torch.cat([noted, noted.new_tensor([table.padding_key])])
        self._listing = earlier.listing(store.tiers(lent=True), sought).on_cpu()
        self._gone = noted[~search(self._listing.keys, noted)[0]]
        last_used = self._listing.usage[:, LAST_USED]
        was_stepped = (last_used > earlier.steps + earlier.is_within_step) & (last_used <= store.steps)
        self._is_likely_changed = was_stepped & store.weight.requires_grad

    def _problem(self, table: KeyedTable) -> str | None:
        keys, usage, *_, sources = self._listing
        state = {name: each.new_empty(len(keys), *each.shape[1:], device="meta") for name, each in sources[0].items()}
        state |= {"keys": keys, "counts": usage[:, COUNT], "last_used": usage[:, LAST_USED]}
        state |= {name: torch.tensor(getattr(self._facts, name), device="cpu") for name in SCALARS} | self._waiting
        for keys in (state[name] for name in ("keys", "waiting_keys") if name in state):
            if self._placement.ranks > 1 and len(strays := keys[~table.owns(keys)]):
                return f"it has the key {int(strays[0])}, which another rank owns"
        return problem_with(state, table.embedding_dim, table.padding_key)

    def _keyed(self, name: str, rows: Rows) -> Keyed:
        self._track(name, entry := Keyed(rows.row, self._parts({ROWS: self._layers(name, ROWS, rows)})))
        return entry

    def _rows(self, name: str) -> Rows:
        listing = self._listing
        sources = {origin: tensors[name] for origin, tensors in enumerate(listing.sources)}
        row = RowType(tuple(sources[0].shape[1:]), sources[0].dtype)
        rows = Rows(row, listing.keys, listing.origins, listing.positions, sources)
        return rows.copied(self._allocate) if self._snapshot else rows

    def _layers(self, name: str, sheet: str, rows: Rows) -> list[Layer]:
        if not self._stored:
            return [rows.layer()]
        layers = self._stored[name][sheet]
        new, removed = changed(rows, self._is_likely_changed, self._gone, layers)
        return [*layers, new.layer(removed)] if len(new.keys) or len(removed) else list(layers)

    def _track(self, name: str, entry: Keyed) -> None:
        if self._tracker:
            self._tracker.claim(entry, self._mark, name)
            if self._stored:
                self._tracker.extended |= {(entry, ROWS), (entry, USAGE)}

    def _allocate(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """For a copy of the rows. That of a table which spills to files lies in such a file too."""
        try:
            return self._store.scratch(shape, dtype)
        except OSError as error:
            raise CheckpointError(f"There is no room to copy the table {self._key!r}: {error.strerror}") from error

    def _parts(self, sheets: Mapping[str, Sequence[Layer]]) -> list[Part | None]:
        index, count = self._placement
        return [Part(self._length, sheets) if number == index else None for number in range(count)]
