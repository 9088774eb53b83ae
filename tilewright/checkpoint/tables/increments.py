"""Finds what a save must add to the layers that are on the disk.

Where nothing is known of the last save, all rows are compared with the stored ones, bit by bit, and no damaged file is
built on.
"""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import torch

from tilewright.checkpoint.contents import Address
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.mapped import MappedFile, Stored
from tilewright.checkpoint.storage.reading import read_checkpoint
from tilewright.checkpoint.tables.entries import Keyed, Part
from tilewright.checkpoint.tables.rows import Layer, Rows, distinct, equal_rows, resolve

# Beyond this, all layers but the first are merged into the new one.
MOST_LAYERS = 8
# How many times as much as is in use a sheet or a file may hold, before what is in use is written anew.
MOST_STORED = 3

# The name of a file, and an offset in it.
Place = tuple[str, int]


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
            name: list(itertools.takewhile(lambda layer: wasteful.isdisjoint(files_of([layer])), layers))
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
    return {file for file, nbytes in used.items() if file.size - file.data_start > MOST_STORED * nbytes}


def files_of(layers: Sequence[Layer]) -> set[MappedFile]:
    return {values.file for layer in layers for values in layer if isinstance(values, Stored)}


def place_of(layer: Layer) -> Place | None:
    return (layer.keys.file.path.name, layer.keys.offset) if isinstance(layer.keys, Stored) else None


def layers_for(rows: Rows, earlier: Sequence[Layer], sound_files: Collection[str] = ()) -> list[Layer]:
    """Layers that add up to `rows`: those of `earlier` that are still of use, and a new one if anything differs."""
    if earlier:
        with contextlib.suppress(CheckpointError):
            layers = _extended(rows, earlier)
            if len(layers) > MOST_LAYERS:
                layers = _extended(rows, layers[:1])
            if sum(layer.keys.shape[0] for layer in layers) <= MOST_STORED * len(rows.keys):
                for file in files_of(layers):
                    if file.path.name not in sound_files:
                        verify_file(file)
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


def verify_file(file: MappedFile) -> None:
    """Checks every byte, since a checkpoint that keeps a layer keeps its whole file."""
    Stored((file.size - file.data_start,), torch.uint8, file, 0).read()
