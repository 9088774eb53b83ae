"""Writes a checkpoint from one rank or many."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from tilewright.checkpoint import interrupts
from tilewright.checkpoint.contents import Address, Contents
from tilewright.checkpoint.errors import CheckpointError, reported
from tilewright.checkpoint.ranks import Ranks
from tilewright.checkpoint.storage.checksums import SummedFile
from tilewright.checkpoint.storage.codec import Frozen
from tilewright.checkpoint.storage.crc import crc32
from tilewright.checkpoint.storage.disk import explained, write_all, writing
from tilewright.checkpoint.storage.manifest import Record, data_file_name, record_of
from tilewright.checkpoint.storage.replicas import refuse_differences, replica_sums
from tilewright.checkpoint.storage.safetensors_file import METADATA_KEY, lay_out
from tilewright.checkpoint.storage.shares import Division, Holdings, Shard
from tilewright.checkpoint.storage.streaming import ChunkSums, stream
from tilewright.checkpoint.storage.transaction import Transaction
from tilewright.checkpoint.tables.entries import Keyed
from tilewright.checkpoint.tables.increments import stored_tables
from tilewright.checkpoint.tables.tracking import Tracker
from tilewright.checkpoint.tables.writing import TableRecords, joined
from tilewright.checkpoint.values import Values

T = TypeVar("T")


@interrupts.held()
def write_checkpoint(
    path: Path,
    contents: Contents,
    ranks: Ranks,
    incremental: bool = False,
    may_differ: Collection[str] = (),
    tracker: Tracker | None = None,
) -> None:
    """Every rank calls this. If it fails on one, all raise, and `path` keeps the checkpoint that it had.

    What several ranks hold must be equal, except the weights that `may_differ`: those are taken from the lowest rank.
    """
    path = path.absolute()
    transaction = Transaction(path)
    held: list[Holdings] = []

    def on_all(step: Callable[[], T]) -> list[T]:
        return ranks.gather(lambda: _reported(step, path))

    def on_first(step: Callable[[], Any]) -> Any:
        return on_all(step if ranks.index == 0 else lambda: None)[0]

    def offer() -> Any:
        held.append(Holdings(contents, among_many=ranks.count > 1))
        return held[0].offer

    def commit() -> None:
        with interrupts.held():
            transaction.commit()
            transaction.close()

    offers = on_all(offer)
    division = Division(offers)
    if ranks.count > 1:
        refuse_differences(on_all(lambda: replica_sums(held[0], offers, may_differ)))
    share = _Share(path, ranks.index, incremental, tracker)
    try:
        try:
            generation = on_first(lambda: transaction.begin(ranks.count))
            written = on_all(lambda: share.write(held[0], division, generation))
            on_first(lambda: transaction.prepare(_sections(division, written) | {"ambiguous": contents.ambiguous}))
        except CheckpointError:
            # Only an error that all ranks share proves that rank 0 will not commit.
            share.remove()
            raise
        on_first(commit)
        if tracker:
            tracker.confirm(held[0].entries, *written[ranks.index])
    finally:
        transaction.close()


def _reported(step: Callable[[], T], path: Path) -> T:
    with reported(f"Cannot save to {path}"), explained("save to", path):
        return step()


class _Share:
    """The files of one rank."""

    def __init__(self, folder: Path, rank: int, incremental: bool, tracker: Tracker | None) -> None:
        self._folder, self._rank, self._incremental, self._tracker = folder, rank, incremental, tracker
        self._files: dict[str, dict[str, tuple[Values, Record]]] = {}
        self._created: list[Path] = []

    def write(self, holdings: Holdings, division: Division, generation: str) -> tuple[Record, dict[Address, Record]]:
        """Returns the manifest's records of the files, and of what is in them."""
        # Only now is the folder locked, so that what an increment builds on cannot be replaced before the commit.
        earlier = stored_tables(self._folder) if self._incremental and holdings.offer.tables else {}
        tables = TableRecords(earlier, self._tracker)
        records = {
            address: self._add(address, entry, tables)
            for address, entry in holdings.entries.items()
            if division.writes(self._rank, address)
        }
        files = {file_id: self._write_file(file_id, data_file_name(file_id, generation)) for file_id in self._files}
        return files | tables.kept_files, records

    def remove(self) -> None:
        """Deletes this rank's files. Rank 0 clears up too, but it cannot reach a folder that is not shared."""
        for path in self._created:
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _add(self, address: Address, entry: Values | Frozen | Keyed, tables: TableRecords) -> Record:
        name = "/".join([str(part).replace("%", "%25").replace("/", "%2F") for part in address])
        kind = "optimizer" if address[0] == "optimizer" else "state"
        if isinstance(entry, Keyed):
            kind = "optimizer-tables" if address[0] == "optimizer" else "tables"
            return tables.record(address, entry, lambda own, values: self._place(kind, f"{name}/{own}", values))
        if isinstance(entry, Frozen):
            tensors = [self._place(kind, f"{name}/{n}", each) for n, each in enumerate(entry.tensors)]
            return {"value": entry.tree, "tensors": tensors} if tensors else {"value": entry.tree}
        if isinstance(entry, Shard) and entry.is_partial:
            where = {"start": list(entry.box.start), "shape": list(entry.box.size)}
            shard = self._place("shards" if address[0] == "weights" else kind, name, entry.values, where)
            return record_of(entry) | {"shards": [shard]}
        if address[0] == "weights":
            kind, name = ("shards", name) if address[1] == METADATA_KEY else ("weights", address[1])
        return self._place(kind, name, entry)

    def _place(self, kind: str, name: str, values: Values, where: Record | None = None) -> Record:
        """`where` is a shard's box. The record gets its offset when the file is laid out."""
        record = (where or record_of(values)) | {"file": f"{kind}-{self._rank}"}
        self._files.setdefault(record["file"], {})[name] = values, record
        return record

    def _write_file(self, file_id: str, name: str) -> Record:
        members, path, sums = self._files[file_id], self._folder / name, ChunkSums()
        layout = lay_out({key: values for key, (values, _) in members.items()}, {"format": "pt"})
        for key, offset in layout.offsets.items():
            members[key][1]["offset"] = offset
        with explained("write", path), writing(path) as descriptor:
            self._created.append(path)
            write_all(descriptor, layout.header)
            stream(descriptor, (members[key][0] for key in layout.offsets), sums)
        size = len(layout.header) + sum(values.nbytes for values, _ in members.values())
        packed = b"".join(each.to_bytes(4, "big") for each in sums.sums)
        return SummedFile(path, size, len(layout.header), crc32(layout.header), packed, verify=False).record()


def _sections(division: Division, written: list[tuple[Record, dict[Address, Record]]]) -> Record:
    """The manifest, from what each rank wrote."""
    records = [each for _, each in written]
    weights: Record = {}
    optimizers: list[Record] = [
        {
            "kind": kind,
            "groups": [
                {"keys": keys, "options": records[rank]["group", number, n]} for (rank, n), keys in groups.items()
            ],
            "state": {},
        }
        for number, (kind, groups) in enumerate(division.optimizers)
    ]
    for address, writers in division.writers.items():
        record = records[writers[0]][address] if writers else {"tied": division.ties[address[1]]}
        if "parts" in record:
            record = joined([records[rank][address] for rank in writers])
        elif len(writers) > 1:
            record = record | {"shards": [records[rank][address]["shards"][0] for rank in writers]}
        if address[0] == "weights":
            weights[address[1]] = record
        else:
            optimizers[address[1]]["state"].setdefault(address[2], {})[address[3]] = record
    state: Record = {name: [] for name in division.state_writers}
    rng = []
    for address, record in (item for each in records for item in each.items()):
        if address[0] == "state":
            state[address[1]].append(record)
        elif address[0] == "rng":
            rng.append(record)
    return {
        "files": {file_id: record for files, _ in written for file_id, record in files.items()},
        "weights": weights,
        "optimizers": optimizers,
        "state": state,
        "rng": rng,
        "extra": records[0].get(("extra",)),
        "modules": division.module_metadata,
    }
