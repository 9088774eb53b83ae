"""Finds what a save must add to the layers that are on the disk.

Rows are compared with the stored ones, bit by bit. So nothing has to be remembered between saves, and a save never
builds on a file that is damaged.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from pathlib import Path

import torch

from tilewright.checkpoint.contents import Address
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.mapped import Stored
from tilewright.checkpoint.storage.reading import read_checkpoint
from tilewright.checkpoint.tables.entries import Keyed
from tilewright.checkpoint.tables.rows import Layer, Rows, distinct, equal_rows, resolve

# Beyond this, all layers but the first are merged into the new one.
_MOST_LAYERS = 8
# The rows that the layers may hold for each one in use. Beyond it, the sheet is written whole.
_MOST_STORED = 3


def stored_tables(folder: Path) -> dict[Address, Keyed]:
    """The tables and moments in `folder`, by address. There are none if it has no checkpoint that can be read."""
    try:
        entries = read_checkpoint(folder).by_address()
    except CheckpointError:
        return {}
    return {address: entry for address, entry in entries.items() if isinstance(entry, Keyed)}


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
    for file in {values.file for layer in layers for values in layer if isinstance(values, Stored)}:
        Stored((file.size - file.data_start,), torch.uint8, file, 0).read()
