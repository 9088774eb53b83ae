"""Loads a saved table into a live one. A shard takes only the keys that it owns."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.live import LiveModel
from tilewright.checkpoint.planning.load_plan import LoadPlan
from tilewright.checkpoint.planning.rewriting import unwrapped
from tilewright.checkpoint.tables.entries import ROWS, Keyed, Table
from tilewright.checkpoint.tables.rows import Rows
from tilewright.common.state_names import TABLE_STATES, state_shape
from tilewright.tables.listing import Slab
from tilewright.tables.state import problem_with
from tilewright.tables.table import KeyedTable


def table_writes(model: LiveModel, planned: LoadPlan) -> list[Callable[[], None]]:
    """Checks everything and changes nothing. The functions that it returns write to the tables."""
    moments = {
        id(each.param): {name: entry for name, (_, entry) in each.state.items() if isinstance(entry, Keyed)}
        for optimizer in reversed(planned.optimizers)
        for each in optimizer.parameters
    }
    writes: dict[int, Callable[[], None]] = {}
    for key, table in model.tables.items():
        value = planned.weights.values.get(key)
        if value is not None and isinstance(saved := unwrapped(value), Table) and id(table) not in writes:
            writes[id(table)] = _TableLoad(key, table, saved, moments.get(id(table.weight), {})).run
    # A table that keeps its rows starts afresh in its optimizer, as any new weight does.
    kept = (table for table in model.tables.values() if id(table) not in writes and id(table.weight) in moments)
    return [*writes.values(), *(functools.partial(table.store.change, table.store.clear_moments) for table in kept)]


class _TableLoad:
    """Making one reads the keys and verifies the rows, and changes nothing. `run` writes to the table."""

    def __init__(self, key: str, table: KeyedTable, saved: Table, moments: Mapping[str, Keyed]) -> None:
        self._table = table
        owns = None if table.shard_group is None else functools.partial(_owned, table)
        try:
            self._weight, self._state = saved.state(owns, table.placement)
            self._moments = {name: moment.sheet(ROWS, owns) for name, moment in moments.items()}
            self._check()
            self.run = table.prepare_restore(self._state, self._state_names(), self._slabs())
        except (CheckpointError, OSError) as error:
            raise CheckpointError(f"The table {key!r} cannot be loaded: {error}") from error

    def _slabs(self) -> list[Slab]:
        return [
            Slab(name, functools.partial(_read, rows, index))
            for name, rows in {"weight": self._weight, **self._moments}.items()
            for index in rows.slabs()
        ]

    def _state_names(self) -> tuple[str, ...]:
        return next((group for group in TABLE_STATES if self._moments.keys() & set(group)), ())

    def _check(self) -> None:
        check_state(self._weight, self._state, self._table.padding_key)
        for name, rows in self._moments.items():
            if (
                name not in self._state_names()
                or rows.row.shape != state_shape(name, self._weight.shape)[1:]
                or not self._weight.find(rows.keys)[0].all()
            ):
                raise CheckpointError(f"its {name!r} does not fit its rows")


def check_state(weight: Rows, state: Mapping[str, Tensor], padding_key: int | None = None) -> None:
    """Raises if what `Table.state()` gave would not load into a table of its width."""
    stand_in = torch.empty(weight.shape, dtype=weight.dtype, device="meta")
    if problem := problem_with({**state, "weight": stand_in}, weight.shape[1], padding_key):
        raise CheckpointError(problem)


def _owned(table: KeyedTable, keys: Tensor) -> Tensor:
    return table.owns(keys if table.weight.is_meta else keys.to(table.weight.device)).cpu()


def _read(rows: Rows, index: slice) -> tuple[Tensor, Tensor]:
    return rows.keys[index], rows.peek(index)
