"""Which rank writes which part of a table, and the records that they make of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tilewright.checkpoint.contents import Address
from tilewright.checkpoint.storage.checksums import SummedFile
from tilewright.checkpoint.storage.manifest import Record, record_of
from tilewright.checkpoint.storage.mapped import Stored
from tilewright.checkpoint.tables.entries import Keyed, Table, row_type
from tilewright.checkpoint.tables.extending import compacted
from tilewright.checkpoint.tables.increments import layers_for
from tilewright.checkpoint.tables.rows import Layer, resolve
from tilewright.checkpoint.tables.tracking import Tracker
from tilewright.checkpoint.values import Values
from tilewright.common.dtypes import dtype_name


class TableOutline(NamedTuple):
    """What a rank tells the others. All that hold the table must agree on its `description`."""

    description: str
    held: tuple[bool, ...]
    needs_all_parts: bool

    @classmethod
    def of(cls, entry: Keyed) -> TableOutline:
        description = f"a table of {dtype_name(entry.dtype)} rows of width {entry.shape[1]}"
        if isinstance(entry, Table) and len(entry.parts) > 1:
            description += "".join(f", {name} {value}" for name, value in entry.facts()._asdict().items() if value)
        held = tuple(part is not None for part in entry.parts)
        # A rank that never had a gradient has no moments.
        return cls(f"{description}, parts {len(held)}", held, isinstance(entry, Table))


def writers_of(name: str, outlines: Mapping[int, TableOutline | None], problems: list[str]) -> list[int]:
    """The lowest rank that holds each part."""
    described = {each.description if each else "no table": rank for rank, each in outlines.items()}
    if len(described) > 1:
        problems.append(f"{name} is " + " and ".join(f"{text} on rank {rank}" for text, rank in described.items()))
        return []
    holders = {rank: each for rank, each in outlines.items() if each}
    first = holders[min(holders)]
    writers = [next((rank for rank, each in holders.items() if each.held[n]), None) for n in range(len(first.held))]
    if None in writers and first.needs_all_parts:
        problems.append(f"part {writers.index(None)} of the sharded table {name} is on a rank that does not save it")
    return sorted({rank for rank in writers if rank is not None})


def joined(records: Sequence[Record]) -> Record:
    """Merges the records that the writers of a table made of their own parts."""
    parts = zip(*(record["parts"] for record in records), strict=True)
    return records[0] | {"parts": [next(filter(None, each), None) for each in parts]}


class TableRecords:
    """`earlier` are the entries to build on. `kept_files` has the records of their files that are still needed."""

    def __init__(self, earlier: Mapping[Address, Keyed], tracker: Tracker | None) -> None:
        self._earlier = earlier
        self._extended, self._sound_files = (tracker.extended, tracker.sound_files) if tracker else (set(), {})
        self.kept_files: Record = {}

    def record(self, address: Address, entry: Keyed, place: Callable[[str, Values], Record]) -> Record:
        """`place` takes a tensor that is to be written, under a name, and returns its record."""
        parts: list[Record | None] = [None] * len(entry.parts)
        for number, part in enumerate(entry.parts):
            if part is not None:
                sheets = {}
                for sheet, own in part.sheets.items():
                    row, earlier = row_type(sheet, entry.row), self._earlier_layers(address, entry, number, sheet)
                    if (entry, sheet) not in self._extended:
                        layers = layers_for(resolve(row, [own]), earlier, self._sound_files)
                    else:
                        layers = compacted(row, part.length, own, earlier) or layers_for(resolve(row, [own]), ())
                    sheets[sheet] = [self._layer(f"{number}/{sheet}", layer, place) for layer in layers]
                parts[number] = {"length": part.length, "sheets": sheets}
        record = {"dtype": dtype_name(entry.dtype), "width": entry.shape[1], "parts": parts}
        if isinstance(entry, Table):
            # As text, since many readers of JSON round large integers.
            record["table"] = entry.facts()._asdict() | {"seed": str(entry.facts().seed)}
        return record

    def _earlier_layers(self, address: Address, entry: Keyed, number: int, sheet: str) -> Sequence[Layer]:
        earlier = self._earlier.get(address)
        if earlier is None or (earlier.row, len(earlier.parts)) != (entry.row, len(entry.parts)):
            return ()
        return part.sheets.get(sheet, ()) if (part := earlier.parts[number]) else ()

    def _layer(self, name: str, layer: Layer, place: Callable[[str, Values], Record]) -> Record:
        return {
            field: self._kept(values) if isinstance(values, Stored) else place(f"{name}/{field}", values)
            for field, values in layer._asdict().items()
        }

    def _kept(self, values: Stored) -> Record:
        assert isinstance(values.file, SummedFile)
        file_id = values.file.path.stem
        if file_id not in self.kept_files:
            self.kept_files[file_id] = values.file.record()
        return record_of(values) | {"file": file_id, "offset": values.offset}
