"""Finds the table of a parameter."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.tables.table import KeyedTable

_tables: weakref.WeakSet[KeyedTable] = weakref.WeakSet()


def register(table: KeyedTable) -> None:
    _tables.add(table)


def tables_by_weight() -> dict[int, KeyedTable]:
    """Keyed by `id(parameter)`."""
    return {id(table.weight): table for table in _tables}
