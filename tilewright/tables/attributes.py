"""The entries of a table's state dict as its attributes, which torch's `get_model_state_dict` requires."""

from __future__ import annotations

from typing import Any

from tilewright.tables.contents import state_of
from tilewright.tables.store import Store


class _Entry:
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, table: StateAttributes | None, owner: type) -> Any:
        if table is None:
            return self
        store = table.store
        if store.rows.is_meta or self._name not in (state := store.journal.run(state_of, store, [self._name])):
            raise AttributeError(self._name)
        return state[self._name]


class StateAttributes:
    store: Store

    counts, last_used, exp_avg, exp_avg_sq = _Entry(), _Entry(), _Entry(), _Entry()
    sum, row_sum, accumulator, linear = _Entry(), _Entry(), _Entry(), _Entry()
    waiting_keys, waiting_counts, waiting_last_used = _Entry(), _Entry(), _Entry()
    bloom_counters, bloom_hashes = _Entry(), _Entry()
