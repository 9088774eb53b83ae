"""An export for serving: a checkpoint that holds only the keys and rows of a model's hash tables."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.checkpoint.contents import Contents, Entry
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.live import LiveModel
from tilewright.checkpoint.selection import Selection, idle_patterns
from tilewright.checkpoint.storage.codec import freeze
from tilewright.checkpoint.storage.disk import reading
from tilewright.checkpoint.storage.manifest import MANIFEST
from tilewright.checkpoint.storage.reading import read_checkpoint
from tilewright.checkpoint.tables.capturing import TableCapture
from tilewright.checkpoint.tables.encodings import ENCODINGS, SCALE_BYTES, decoded
from tilewright.checkpoint.tables.entries import ROWS, Keyed
from tilewright.checkpoint.tables.folders import EXPORT_MARK, check_folder_for_export, descriptions
from tilewright.checkpoint.tables.rows import Rows
from tilewright.checkpoint.tables.tracking import Tracker

_OPTIONS = ("padding_key", "mode", "include_last_offset")


class Served(NamedTuple):
    """A table whose rows stay in their files. `dtype` is the one that it was trained in."""

    name: str
    rows: Rows
    dtype: torch.dtype
    padding_key: int | None
    mode: str = "mean"
    include_last_offset: bool = False

    @property
    def width(self) -> int:
        return self.rows.shape[1] - (SCALE_BYTES if self.rows.dtype == torch.uint8 else 0)

    def read(self, keys: Tensor, dtype: torch.dtype) -> Tensor:
        """The rows of flat keys on the CPU, and zeros for a key that has none."""
        is_known, places = self.rows.find(keys)
        found = decoded(self.rows.take(places), dtype)
        return (
            found if len(found) == len(keys) else found.new_zeros(len(keys), self.width).index_put_([is_known], found)
        )


def contents_for_serving(
    model: LiveModel, selection: Selection, dtype: torch.dtype | None, tracker: Tracker
) -> Contents:
    if dtype is not None and dtype not in ENCODINGS:
        raise CheckpointError(f"dtype must be torch.float32, float16, bfloat16 or int8, not {dtype!r}")
    if problems := idle_patterns(selection.only, model.tables):
        raise refusal("Nothing was exported", problems)
    if not (tables := {key: table for key, table in model.tables.items() if key in selection}):
        raise CheckpointError("Nothing was exported: the model has no hash table, or none is selected")
    check_folder_for_export(tracker.folder, tables, tracker.incremental)
    entries: dict[int, Entry] = {}
    for key, table in tables.items():
        if table.placement.ranks > tracker.ranks:
            raise CheckpointError(f"The table {key!r} is sharded, so all its ranks must export it together")
        if id(table) not in entries:
            entries[id(table)] = TableCapture(key, table, tracker, encoding=dtype).served()
    described = {
        key: {"dtype": table.weight.dtype} | {name: getattr(table, name) for name in _OPTIONS if hasattr(table, name)}
        for key, table in tables.items()
    }
    weights = {key: entries[id(table)] for key, table in tables.items()}
    return Contents("", weights, extra=freeze({EXPORT_MARK: described}, "the tables' settings", snapshot=False))


def open_served(path: Path, name: str | None, verify: bool) -> Served:
    """Without a `name`, the only table. An export that is replaced meanwhile is opened again."""
    while True:
        manifest = _manifest_in(path)
        try:
            return _served(path, read_checkpoint(path, verify), name)
        except CheckpointError:
            if _manifest_in(path) == manifest:
                raise


def _manifest_in(path: Path) -> bytes:
    with reading(path / MANIFEST) as file:
        return file.read()


def _served(path: Path, contents: Contents, name: str | None) -> Served:
    if not (described := descriptions(contents)):
        raise CheckpointError(f"{path} is a checkpoint, and no export for serving. Make one with export_tables")
    if name is None and len(described) == 1:
        (name,) = described
    if name is None or not isinstance(entry := contents.weights.get(name), Keyed):
        raise CheckpointError(f"Name one of the tables in {path}: {', '.join(map(repr, described))}, not {name!r}")
    return Served(name, entry.sheet(ROWS), **described[name])
