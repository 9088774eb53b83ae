"""How two tables differ, key by key, whatever their parts and layers."""

from __future__ import annotations

import torch

from tilewright.checkpoint.tables.entries import ROWS, USAGE, WAITING, Keyed, Table
from tilewright.checkpoint.tables.rows import Rows, equal_rows
from tilewright.common.dtypes import dtype_name


def table_difference(first: Keyed, second: Keyed) -> str:
    """Empty if they are the same."""
    if first.row != second.row:
        return " against ".join(f"{dtype_name(each.dtype)} rows of width {each.shape[1]}" for each in (first, second))
    rows = first.sheet(ROWS), second.sheet(ROWS)
    found = [*_one_sided("keys", *rows), *_changed("rows", *rows)]
    if isinstance(first, Table) and isinstance(second, Table):
        waiting = first.sheet(WAITING), second.sheet(WAITING)
        found += _changed("counts or ages", first.sheet(USAGE), second.sheet(USAGE))
        found += [*_one_sided("waiting keys", *waiting), *_changed("waiting counts or ages", *waiting)]
        facts = zip(first.facts()._fields, first.facts(), second.facts(), strict=True)
        found += [f"{name} is {one} against {other}" for name, one, other in facts if one != other]
        if first.facts().bloom_size == second.facts().bloom_size:
            count = int((first.bloom_counters() != second.bloom_counters()).sum())
            found += [f"Bloom counters that differ: {count:,}"] if count else []
    return "; ".join(found)


def _one_sided(what: str, first: Rows, second: Rows) -> list[str]:
    sides = (("first", first, second), ("second", second, first))
    return [
        text
        for side, own, other in sides
        for text in _counted(f"{what} only in the {side}", own.keys[~other.find(own.keys)[0]])
    ]


def _changed(what: str, first: Rows, second: Rows) -> list[str]:
    is_shared, places = second.find(first.keys)
    shared = first.where(is_shared)
    return _counted(f"{what} that differ", shared.keys[~equal_rows(shared, second.where(places))])


def _counted(what: str, keys: torch.Tensor) -> list[str]:
    return [f"{what}: {len(keys):,}, such as key {int(keys[0])}"] if len(keys) else []
