"""Finds the table of a parameter."""

from __future__ import annotations

import weakref

from tilewright.tables.table import KeyedTable

_tables: weakref.WeakValueDictionary[int, KeyedTable] = weakref.WeakValueDictionary()


def register(table: KeyedTable) -> None:
    _tables[id(table)] = table


def tables_by_weight() -> dict[int, KeyedTable]:
    """Keyed by `id(parameter)`."""
    # A list of references, since another thread may be making a table. That one has no store yet.
    tables = (reference() for reference in _tables.valuerefs())
    return {id(table.store.weight): table for table in tables if table is not None and "store" in vars(table)}
