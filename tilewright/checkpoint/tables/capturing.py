"""Describes this rank's part of a live table. Without a snapshot, its rows are read only as they are written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.tables.entries import BLOOM, ROWS, USAGE, WAITING, Facts, Keyed, Part, Table
from tilewright.checkpoint.tables.rows import Rows
from tilewright.tables.streaming import admission_state

if TYPE_CHECKING:
    from tilewright.tables.table import KeyedTable


class TableCapture:
    def __init__(self, key: str, table: KeyedTable, snapshot: bool) -> None:
        if table.weight.is_meta:
            raise CheckpointError(f"{key!r} is on the meta device, and has no values to save")
        self._table, self._snapshot = table, snapshot
        positions = table.directory.rows_by_key()
        keys = table.row_keys[positions]
        if table.shard_group is not None and len(strays := keys[~table.owns(keys)]):
            raise CheckpointError(f"The sharded table {key!r} has the key {int(strays[0])}, which another rank owns")
        self._keys, self._positions = keys.cpu(), positions.cpu()

    def table(self) -> Table:
        table, waiting = self._table, admission_state(self._table)
        sheets = {ROWS: self._rows(table.weight.data), USAGE: self._rows(table.directory.usage)}
        facts = Facts(table.seed, table.steps)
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
        moments = {name: self._rows(tensor) for name, tensor in self._table.moments.items()}
        return {name: Keyed(rows.row, self._parts({ROWS: rows})) for name, rows in moments.items()}

    def _rows(self, source: Tensor) -> Rows:
        rows = Rows.of(self._keys, source, self._positions)
        return rows.copied() if self._snapshot else rows

    def _parts(self, sheets: Mapping[str, Rows]) -> list[Part | None]:
        group = self._table.shard_group
        index, count = (0, 1) if group is None else (dist.get_rank(group), dist.get_world_size(group))
        own = Part(len(self._keys), {name: [rows.layer()] for name, rows in sheets.items()})
        return [own if number == index else None for number in range(count)]
