"""Remembers what a save stored of each live table, so that the next one need not read all of it again.

Files are never rewritten and never share a name. So layers at the places that a save noted, in files that nobody has
touched since, are what that save stored.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tilewright.checkpoint.contents import Address, Entry
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.manifest import Record
from tilewright.checkpoint.storage.mapped import MappedFile
from tilewright.checkpoint.storage.reading import read_checkpoint
from tilewright.checkpoint.tables.entries import Keyed
from tilewright.checkpoint.tables.increments import Place, files_of, place_of, verify_file
from tilewright.checkpoint.tables.rows import Layer
from tilewright.tables.changes import Mark

# File times move in ticks of up to 10 ms, and a second write within one would not show.
_SETTLED_NANOSECONDS = 20_000_000
# For a larger file, waiting that long is quicker than comparing its checksums in the next save.
_QUICKLY_VERIFIED_BYTES = 64 << 20

Sheets = Mapping[str, Sequence[Layer]]
_Status = tuple[int, ...]


class Receipt(NamedTuple):
    """Where this rank's part of a table or a moment was stored. A file's status is None if it cannot vouch for it."""

    address: Address
    part: int
    places: Mapping[str, Sequence[Place]]
    statuses: Mapping[str, _Status | None]


class Tracker:
    """For one save to `folder` by so many `ranks`."""

    def __init__(self, folder: Path, incremental: bool, ranks: int) -> None:
        self.folder, self.incremental, self.ranks = Path(os.path.realpath(folder)), incremental, ranks
        # The files that are known to be undamaged, by name.
        self.sound_files: dict[str, _Status | None] = {}
        # The sheets that consist of stored layers and what has changed since.
        self.extended: set[tuple[Keyed, str]] = set()
        self._claims: dict[Keyed, tuple[Mark, str]] = {}

    def stored(self, receipt: Receipt | None) -> Sheets | None:
        """The layers of a receipt, if the folder still has just those. They stay readable even if it is replaced."""
        if receipt is None or not isinstance(entry := self._entries.get(receipt.address), Keyed):
            return None
        sheets = part.sheets if receipt.part < len(entry.parts) and (part := entry.parts[receipt.part]) else {}
        if {name: [place_of(layer) for layer in layers] for name, layers in sheets.items()} != receipt.places:
            return None
        try:
            for file in files_of([layer for layers in sheets.values() for layer in layers]):
                self._check(file, receipt.statuses.get(file.path.name))
        except CheckpointError:
            return None
        return sheets

    def claim(self, entry: Keyed, mark: Mark, name: str) -> None:
        """Once `entry` is committed, `mark` gets a receipt for it under this name."""
        self._claims[entry] = mark, name

    def confirm(self, entries: Mapping[Address, object], files: Record, records: Mapping[Address, Record]) -> None:
        """Takes what this rank has written, after the commit."""
        for address, record in records.items():
            if isinstance(entry := entries[address], Keyed) and entry in self._claims:
                number, part = next((n, part) for n, part in enumerate(record["parts"]) if part)
                places = {
                    sheet: [(files[layer["keys"]["file"]]["name"], layer["keys"]["offset"]) for layer in layers]
                    for sheet, layers in part["sheets"].items()
                }
                names = {name for each in places.values() for name, _ in each}
                statuses = {name: self.sound_files.get(name) or _settled_status(self.folder / name) for name in names}
                mark, name = self._claims[entry]
                mark.receipts[name] = Receipt(address, number, places, statuses)

    @functools.cached_property
    def _entries(self) -> Mapping[Address, Entry]:
        try:
            return read_checkpoint(self.folder).by_address() if self.incremental else {}
        except CheckpointError:
            return {}

    def _check(self, file: MappedFile, known: _Status | None) -> None:
        file.check_header()
        if file.path.name not in self.sound_files:
            if (status := _settled_status(file.path)) is None or status != known:
                verify_file(file)
            self.sound_files[file.path.name] = status


def _settled_status(path: Path) -> _Status | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        unsettled = min(status.st_ctime_ns + _SETTLED_NANOSECONDS - time.time_ns(), _SETTLED_NANOSECONDS)
        if unsettled <= 0 or status.st_size > _QUICKLY_VERIFIED_BYTES:
            time.sleep(max(unsettled, 0) / 1e9)
            return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return None
