"""Finds what a save must add to the layers that are on the disk.

Rows are compared with the stored ones, bit by bit. So nothing has to be remembered between saves, and a save never
builds on a file that is damaged.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from tilewright.checkpoint.contents import Address
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.mapped import MappedFile, Stored
from tilewright.checkpoint.storage.reading import read_checkpoint
from tilewright.checkpoint.tables.entries import Keyed, Part
from tilewright.checkpoint.tables.rows import Layer, Rows, distinct, equal_rows, resolve

# Beyond this, all layers but the first are merged into the new one.
_MOST_LAYERS = 8
# How many times as much as is in use a sheet or a file may hold, before what is in use is written anew.
_MOST_STORED = 3


def stored_tables(folder: Path) -> dict[Address, Keyed]:
    """What can be built on of the tables and moments in `folder`. Nothing, if it has no readable checkpoint."""
    try:
        entries = read_checkpoint(folder).by_address()
    except CheckpointError:
        return {}
    tables = {address: entry for address, entry in entries.items() if isinstance(entry, Keyed)}
    wasteful = _mostly_unused_files(set(tables.values()))

    def worth_keeping(part: Part) -> Part:
        sheets = {
            name: list(itertools.takewhile(lambda layer: wasteful.isdisjoint(_files_of([layer])), layers))
            for name, layers in part.sheets.items()
        }
        return part._replace(sheets=sheets)

    return {
        address: Keyed(entry.row, [part and worth_keeping(part) for part in entry.parts])
        for address, entry in tables.items()
    }


def _mostly_unused_files(tables: Iterable[Keyed]) -> set[MappedFile]:
    """A file holds the layers of all sheets of one save, and any one of them keeps it on the disk."""
    used: Counter[MappedFile] = Counter()
    sheets = (layers for table in tables for part in table.parts if part for layers in part.sheets.values())
    for values in (values for layers in sheets for layer in layers for values in layer):
        if isinstance(values, Stored):
            used[values.file] += values.nbytes
    return {file for file, nbytes in used.items() if file.size - file.data_start > _MOST_STORED * nbytes}


def _files_of(layers: Sequence[Layer]) -> set[MappedFile]:
    return {values.file for layer in layers for values in layer if isinstance(values, Stored)}


def layers_for(rows: Rows, earlier: Sequence[Layer]) -> list[Layer]:
    """Layers that add up to `rows`: those of `earlier` that are still of use, and a new one if anything differs."""
    if earlier:
        with contextlib.suppress(CheckpointError):
            layers = _extended(rows, earlier)
            if len(layers) > _MOST_LAYERS:
                layers = _extended(rows, layers[:1])
            if sum(layer.keys.shape[0] for layer in layers) <= _MOST_STORED * len(rows.keys):
                _verify_files(layers)
                return layers
    return [rows.layer()] if len(rows.keys) else []


def _extended(rows: Rows, earlier: Sequence[Layer]) -> list[Layer]:
    stored = resolve(rows.row, [earlier])
    is_stored, places = stored.find(rows.keys)
    is_equal = equal_rows(rows.where(is_stored), stored.where(places))
    in_use = set(distinct(stored.origins[places[is_equal]]))
    if not in_use:
        return layers_for(rows, ())
    first = min(in_use)
    kept = [layer for n, layer in enumerate(earlier) if n in in_use or (n > first and layer.removed.nbytes)]
    is_unchanged = torch.zeros_like(is_stored).masked_scatter_(is_stored, is_equal)
    is_gone = torch.ones_like(stored.keys, dtype=torch.bool).index_fill_(0, places, False)
    new = rows.where(~is_unchanged).layer(stored.keys[is_gone])
    return [*kept, new] if new.keys.nbytes or new.removed.nbytes else kept


def _verify_files(layers: Sequence[Layer]) -> None:
    """Checks every byte of these layers' files, since the new checkpoint keeps each file whole."""
    for file in _files_of(layers):
        Stored((file.size - file.data_start,), torch.uint8, file, 0).read()
