"""Describes this rank's part of a live table. Without a snapshot, its rows are read only as they are written."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from tilewright.checkpoint.boxes import Shape
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.tables.entries import BLOOM, ROWS, USAGE, WAITING, Facts, Keyed, Part, Table
from tilewright.checkpoint.tables.rows import Rows, RowType
from tilewright.tables.directory import COUNT, LAST_USED
from tilewright.tables.listing import Listing
from tilewright.tables.state import SCALARS, problem_with
from tilewright.tables.table import KeyedTable


class TableCapture:
    """The table as it is now, whatever other threads do to it later. One that would not load is refused."""

    def __init__(self, key: str, table: KeyedTable, snapshot: bool) -> None:
        if table.weight.is_meta:
            raise CheckpointError(f"{key!r} is on the meta device, and has no values to save")
        self._store, self._placement, self._snapshot = table.store, table.placement, snapshot
        table.store.journal.run(self._take, table)
        if problem := self._problem(table):
            raise CheckpointError(f"The table {key!r} was not saved, since it would not load: {problem}")

    def _take(self, table: KeyedTable) -> None:
        store = table.store
        keys, usage, origins, positions, self._sources = Listing.of(store.tiers(lent=True))
        self._keys, self._usage, self._origins, self._positions = (
            each.cpu() for each in (keys, usage, origins, positions)
        )
        self._facts, self._waiting = Facts(store.seed, store.steps), store.admission.state()

    def _problem(self, table: KeyedTable) -> str | None:
        by_row = self._sources[0]
        state = {name: each.new_empty(len(self._keys), *each.shape[1:], device="meta") for name, each in by_row.items()}
        state |= {"keys": self._keys, "counts": self._usage[:, COUNT], "last_used": self._usage[:, LAST_USED]}
        state |= {name: torch.tensor(getattr(self._facts, name), device="cpu") for name in SCALARS} | self._waiting
        for keys in (state[name] for name in ("keys", "waiting_keys") if name in state):
            if self._placement.ranks > 1 and len(strays := keys[~table.owns(keys)]):
                return f"it has the key {int(strays[0])}, which another rank owns"
        return problem_with(state, table.embedding_dim, table.padding_key)

    def table(self) -> Table:
        facts, waiting = self._facts, self._waiting
        sheets = {ROWS: self.rows(), USAGE: Rows.of(self._keys, self._usage)}
        if "waiting_keys" in waiting:
            usage = torch.stack([waiting["waiting_counts"], waiting["waiting_last_used"]], 1)
            sheets[WAITING] = Rows.of(waiting["waiting_keys"], usage.cpu())
        if "bloom_counters" in waiting:
            counters = waiting["bloom_counters"].cpu()
            in_use = counters.nonzero().view(-1)
            sheets[BLOOM] = Rows.of(in_use, counters, in_use)
            facts = facts._replace(bloom_size=len(counters), bloom_hashes=int(waiting["bloom_hashes"]))
        return Table(sheets[ROWS].row, self._parts(sheets), lambda: facts)

    def moments(self) -> dict[str, Keyed]:
        return {name: self.keyed(self._rows(name)) for name in self._sources[0] if name != "weight"}

    def rows(self) -> Rows:
        return self._rows("weight")

    def keyed(self, rows: Rows) -> Keyed:
        """An entry of nothing but `rows`, one for each key."""
        return Keyed(rows.row, self._parts({ROWS: rows}))

    def allocate(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """For a copy of the rows. That of a table which spills to files lies in such a file too."""
        try:
            return self._store.scratch(shape, dtype)
        except OSError as error:
            raise CheckpointError(f"There is no room for a copy of a table: {error.strerror}") from error

    def _rows(self, name: str) -> Rows:
        sources = {origin: tensors[name] for origin, tensors in enumerate(self._sources)}
        row = RowType(tuple(sources[0].shape[1:]), sources[0].dtype)
        rows = Rows(row, self._keys, self._origins, self._positions, sources)
        return rows.copied(self.allocate) if self._snapshot else rows

    def _parts(self, sheets: Mapping[str, Rows]) -> list[Part | None]:
        index, count = self._placement
        own = Part(len(self._keys), {name: [rows.layer()] for name, rows in sheets.items()})
        return [own if number == index else None for number in range(count)]
