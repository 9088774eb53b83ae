"""Reads a checkpoint of our own format. Only the manifest is opened until values are wanted."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tilewright.checkpoint.contents import Contents, Entry, Group, Opaque, OptimizerContents
from tilewright.checkpoint.errors import CheckpointError, problems_of
from tilewright.checkpoint.storage.checksums import SummedFile
from tilewright.checkpoint.storage.codec import Frozen
from tilewright.checkpoint.storage.manifest import MANIFEST, read_manifest
from tilewright.checkpoint.storage.mapped import Stored
from tilewright.checkpoint.storage.safetensors_file import STORABLE, are_sizes
from tilewright.checkpoint.tables.entries import ROWS, SHEETS, Facts, Keyed, Part, Table, row_type
from tilewright.checkpoint.tables.rows import Layer, RowType
from tilewright.checkpoint.values import Patchwork, Values


def read_checkpoint(path: Path, verify: bool = True) -> Contents:
    """Without `verify`, the checks of a piece stop at its file's size and header."""
    return _Reader(path, verify).contents()


def verify_files(path: Path) -> list[str]:
    """Every problem with the manifest or with any byte of a file that it names."""
    try:
        reader = _Reader(path)
    except CheckpointError as error:
        return error.problems
    problems = problems_of([lambda: reader.contents().optimizers()])
    return problems + [problem for file in reader.files.values() for problem in file.problems()]


class _Reader:
    def __init__(self, folder: Path, verify: bool = True) -> None:
        self._path = folder / MANIFEST
        self._manifest = read_manifest(folder)
        with self._parsing():
            records = self._manifest["files"]
            self.files = {file_id: _file(folder, record, verify) for file_id, record in records.items()}

    def contents(self) -> Contents:
        with self._parsing():
            match self._manifest:
                case {"weights": dict(weights), "state": dict(state), "rng": list(rng), "extra": extra}:
                    return Contents(
                        f"Tilewright checkpoint, version {self._manifest['version']}",
                        self._weights(weights),
                        self._optimizers,
                        {name: self._opaques(f"state[{name!r}]", records) for name, records in state.items()},
                        self._opaques("rng", rng),
                        None if extra is None else self._opaque("extra", extra),
                        [self._path, *(self._path.with_name(file.path.name) for file in self.files.values())],
                        module_metadata=self._modules(),
                        ambiguous=self._ambiguous(),
                    )
            raise ValueError("one of the sections weights, state, rng and extra is missing or malformed")

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise CheckpointError(f"{self._path} is malformed: {error}") from error

    def _modules(self) -> dict[str, dict[str, Any]]:
        modules = self._manifest.get("modules", {})
        if not _is_dict_of(dict, modules):
            raise ValueError("its section on modules is not an object of objects")
        return modules

    def _ambiguous(self) -> list[str]:
        keys = self._manifest.get("ambiguous", [])
        if not _is_list_of(str, keys):
            raise ValueError("its ambiguous weights are not a list of keys")
        return keys

    def _weights(self, records: dict[str, Any]) -> dict[str, Entry]:
        ties = {key: record["tied"] for key, record in records.items() if type(record) is dict and "tied" in record}
        stored = {key: self._entry(key, record) for key, record in records.items() if key not in ties}
        for key, target in ties.items():
            if not isinstance(target, str) or target not in stored:
                raise ValueError(f"{key!r} is tied to a weight that is not stored")
        return {key: stored[ties.get(key, key)] for key in records}

    def _optimizers(self) -> list[OptimizerContents]:
        with self._parsing():
            if not isinstance(records := self._manifest.get("optimizers"), list):
                raise ValueError("it has no list of optimizers")
            return [self._optimizer(record) for record in records]

    def _optimizer(self, record: Any) -> OptimizerContents:
        match record:
            case {"kind": str(kind), "groups": list(groups), "state": state} if _is_dict_of(dict, state):
                entries = {
                    key: {name: self._entry(f"{key}: {name}", each) for name, each in named.items()}
                    for key, named in state.items()
                }
                return OptimizerContents(entries, [self._group(group) for group in groups], kind)
        raise ValueError("an optimizer lacks its kind, groups or state")

    def _group(self, record: Any) -> Group:
        match record:
            case {"keys": keys, "options": options} if _is_list_of(str, keys):
                return Group(list(keys), self._opaque("a parameter group", options))
        raise ValueError("a parameter group lacks its keys or options")

    def _entry(self, name: str, record: Any) -> Entry:
        match record:
            case {"parts": _, "dtype": str(code)} if code in STORABLE:
                return self._keyed(name, record, STORABLE[code])
        return self._opaque(name, record) if type(record) is dict and "value" in record else self._tensor(name, record)

    def _opaques(self, name: str, records: Any) -> list[Opaque]:
        if type(records) is not list:
            raise ValueError(f"{name} is not a list")
        return [self._opaque(name, record) for record in records]

    def _opaque(self, name: str, record: Any) -> Opaque:
        if type(record) is not dict or "value" not in record or type(record.get("tensors", [])) is not list:
            raise ValueError(f"{name} has no value")
        tensors = [self._tensor(name, each) for each in record.get("tensors", [])]
        return Frozen.of(record["value"], tensors, f"{name} in {self._path}")

    def _tensor(self, name: str, record: Any) -> Values:
        if type(record) is not dict or type(code := record.get("dtype")) is not str or code not in STORABLE:
            raise ValueError(f"{name!r} has no known dtype")
        if "shards" not in record:
            return self._stored(name, code, record)
        shape, records = record.get("shape"), record["shards"]
        if not (are_sizes(shape) and _is_list_of(dict, records)):
            raise ValueError(f"{name!r} lacks a valid shape or list of shards")
        shards = []
        for each in records:
            values = self._stored(name, code, each)
            if not (are_sizes(each.get("start")) and len(each["start"]) == len(values.shape) == len(record["shape"])):
                raise ValueError(f"a shard of {name!r} has no valid position")
            shards.append((tuple(each["start"]), values))
        if (whole := Patchwork.of_shards(tuple(record["shape"]), STORABLE[code], shards)) is None:
            raise ValueError(f"a shard of {name!r} is missing, or its shards overlap")
        return whole

    def _stored(self, name: str, code: str, record: dict[str, Any]) -> Stored:
        file_id, offset = record.get("file"), record.get("offset")
        if type(file_id) is not str or file_id not in self.files:
            raise ValueError(f"{name!r} is in a file that is not listed")
        if type(offset) is not int or not are_sizes(record.get("shape")):
            raise ValueError(f"{name!r} lacks a valid shape or offset")
        file = self.files[file_id]
        stored = Stored(record["shape"], STORABLE[code], file, offset)
        if not 0 <= offset <= file.size - file.data_start - stored.nbytes:
            raise ValueError(f"{name!r} does not lie within {file.path.name}")
        return stored

    def _keyed(self, name: str, record: dict[str, Any], dtype: torch.dtype) -> Keyed:
        """A hash table, or one of its moments."""
        width, records = record.get("width"), record["parts"]
        is_known = dtype.is_floating_point or (dtype == torch.uint8 and "table" not in record)
        if not (type(width) is int and width > 0 and is_known and type(records) is list and records):
            raise ValueError(f"the table {name!r} lacks a valid width, dtype or list of parts")
        row = RowType((width,), dtype)
        if "table" not in record:
            return Keyed(row, [None if each is None else self._part(name, each, row) for each in records])
        facts = _facts(name, record["table"])
        return Table(row, [self._part(name, each, row) for each in records], lambda: facts)

    def _part(self, name: str, record: Any, row: RowType) -> Part:
        match record:
            case {"length": length, "sheets": dict(sheets)} if are_sizes([length]) and ROWS in sheets:
                known = (sheet for sheet in SHEETS if sheet in sheets)
                return Part(length, {sheet: self._layers(name, sheets[sheet], row_type(sheet, row)) for sheet in known})
        raise ValueError(f"a part of the table {name!r} is missing")

    def _layers(self, name: str, records: Any, row: RowType) -> list[Layer]:
        if not _is_list_of(dict, records):
            raise ValueError(f"the table {name!r} has no list of layers")
        layers = [Layer(*(self._tensor(name, record.get(field)) for field in Layer._fields)) for record in records]
        for keys, rows, removed in layers:
            are_keys = all(each.dtype == torch.int64 and len(each.shape) == 1 for each in (keys, removed))
            if not are_keys or (rows.shape, rows.dtype) != ((*keys.shape, *row.shape), row.dtype):
                raise ValueError(f"the keys and rows of the table {name!r} do not fit together")
        return layers


def _facts(name: str, record: Any) -> Facts:
    match record:
        case {"seed": str(seed), "steps": steps, "bloom_size": size, "bloom_hashes": hashes}:
            if -(2**63) <= int(seed) < 2**63 and all(are_sizes([each]) for each in (steps, size, hashes)):
                return Facts(int(seed), steps, size, hashes)
    raise ValueError(f"the table {name!r} lacks a valid seed, step count or Bloom filter")


def _file(folder: Path, record: dict[str, Any], verify: bool) -> SummedFile:
    match record:
        case {"size": int(size), "header_size": int(start), "header_crc32": int(header), "chunk_crc32": str(sums)}:
            return SummedFile(folder / record["name"], size, start, header, bytes.fromhex(sums), verify)
    raise ValueError(f"{record['name']} lacks its sizes or checksums")


def _is_list_of(kind: type, items: Any) -> bool:
    return type(items) is list and all(type(item) is kind for item in items)


def _is_dict_of(kind: type, items: Any) -> bool:
    return type(items) is dict and _is_list_of(kind, list(items.values()))
