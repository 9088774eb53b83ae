"""Reads a checkpoint of our own format. Only the manifest is opened until values are wanted."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright.checkpoint.boxes import Box, tile_exactly
from tilewright.checkpoint.contents import Contents, Entry, Group, Opaque, OptimizerContents
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.checksums import SummedFile
from tilewright.checkpoint.storage.codec import Frozen
from tilewright.checkpoint.storage.manifest import MANIFEST, read_manifest
from tilewright.checkpoint.storage.mapped import Stored
from tilewright.checkpoint.storage.safetensors_file import DTYPES, PAIRED_DTYPES, are_sizes
from tilewright.checkpoint.tables.reading import read_keyed
from tilewright.checkpoint.values import Patchwork, Values
from tilewright.common.dtypes import dtype_name

_DTYPES = {dtype_name(dtype): dtype for dtype in (*DTYPES.values(), *PAIRED_DTYPES)}


def read_checkpoint(path: Path, verify: bool = True) -> Contents:
    """Without `verify`, the checks of a piece stop at its file's size and header."""
    return _Reader(path, verify).contents()


def verify_files(path: Path) -> list[str]:
    """Every problem with the manifest or with any byte of a file that it names."""
    try:
        reader = _Reader(path)
    except CheckpointError as error:
        return error.problems
    problems = []
    try:
        reader.contents().optimizers()
    except CheckpointError as error:
        problems += error.problems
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
        if type(modules) is not dict or not _all_are(dict, list(modules.values())):
            raise ValueError("its section on modules is not an object of objects")
        return modules

    def _ambiguous(self) -> list[str]:
        keys = self._manifest.get("ambiguous", [])
        if type(keys) is not list or not _all_are(str, keys):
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
            case {"kind": str(kind), "groups": list(groups), "state": dict(state)} if _all_are(dict, state.values()):
                entries = {
                    key: {name: self._entry(f"{key}: {name}", each) for name, each in named.items()}
                    for key, named in state.items()
                }
                return OptimizerContents(entries, [self._group(group) for group in groups], kind)
        raise ValueError("an optimizer lacks its kind, groups or state")

    def _group(self, record: Any) -> Group:
        match record:
            case {"keys": list(keys), "options": options} if _all_are(str, keys):
                return Group(list(keys), self._opaque("a parameter group", options))
        raise ValueError("a parameter group lacks its keys or options")

    def _entry(self, name: str, record: Any) -> Entry:
        match record:
            case {"parts": _, "dtype": str(code)} if code in _DTYPES:
                return read_keyed(name, record, _DTYPES[code], lambda each: self._tensor(name, each))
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
        if type(record) is not dict or type(code := record.get("dtype")) is not str or code not in _DTYPES:
            raise ValueError(f"{name!r} has no known dtype")
        if "shards" not in record:
            return self._stored(name, code, record)
        shape, records = record.get("shape"), record["shards"]
        if not (are_sizes(shape) and type(records) is list and _all_are(dict, records)):
            raise ValueError(f"{name!r} lacks a valid shape or list of shards")
        shards = []
        for each in records:
            values = self._stored(name, code, each)
            if not (are_sizes(each.get("start")) and len(each["start"]) == len(values.shape) == len(record["shape"])):
                raise ValueError(f"a shard of {name!r} has no valid position")
            shards.append((tuple(each["start"]), values))
        if not tile_exactly((Box(start, values.shape) for start, values in shards), tuple(record["shape"])):
            raise ValueError(f"a shard of {name!r} is missing, or its shards overlap")
        return Patchwork.of_shards(record["shape"], _DTYPES[code], shards)

    def _stored(self, name: str, code: str, record: dict[str, Any]) -> Stored:
        file_id, offset = record.get("file"), record.get("offset")
        if type(file_id) is not str or file_id not in self.files:
            raise ValueError(f"{name!r} is in a file that is not listed")
        if type(offset) is not int or not are_sizes(record.get("shape")):
            raise ValueError(f"{name!r} lacks a valid shape or offset")
        file = self.files[file_id]
        stored = Stored(record["shape"], _DTYPES[code], file, offset)
        if not 0 <= offset <= file.size - file.data_start - stored.nbytes:
            raise ValueError(f"{name!r} does not lie within {file.path.name}")
        return stored


def _file(folder: Path, record: dict[str, Any], verify: bool) -> SummedFile:
    match record:
        case {"size": int(size), "header_size": int(start), "header_crc32": int(header), "chunk_crc32": str(sums)}:
            return SummedFile(folder / record["name"], size, start, header, bytes.fromhex(sums), verify)
    raise ValueError(f"{record['name']} lacks its sizes or checksums")


def _all_are(kind: type, items: Any) -> bool:
    return all(type(item) is kind for item in items)
