"""Folders that torch.distributed.checkpoint wrote. Their metadata is a pickle, of which nothing is run."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tilewright.checkpoint.boxes import Shape
from tilewright.checkpoint.contents import Contents, Entry
from tilewright.checkpoint.errors import CheckpointError, problems_of, reported
from tilewright.checkpoint.foreign.copies import Unread
from tilewright.checkpoint.foreign.dcp_items import Chunk, Item, ItemReader
from tilewright.checkpoint.foreign.hints import Hints
from tilewright.checkpoint.foreign.layout import contents_of
from tilewright.checkpoint.foreign.pickles import PLAIN_DATA, Inert, unpickle
from tilewright.checkpoint.foreign.signatures import first_bytes, member
from tilewright.checkpoint.foreign.tree import Place
from tilewright.checkpoint.storage.disk import reading
from tilewright.checkpoint.storage.safetensors_file import are_sizes
from tilewright.checkpoint.values import Patchwork

_METADATA = ".metadata"
# Ranks that save without collectives each write their own.
_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_DAMAGED = "is truncated or damaged, or torch did not write it"


def is_dcp_file(name: str) -> bool:
    return name == _METADATA or name.endswith(".distcp") or bool(_RANK_METADATA.fullmatch(name))


def read_dcp_folder(folder: Path, names: list[str], hints: Hints, verify: bool) -> Contents:
    ranks: list[int | None] = [None]
    if _METADATA not in names:
        ranks = [int(match[1]) for match in map(_RANK_METADATA.fullmatch, names) if match]
    if not ranks:
        raise CheckpointError(
            f"{folder} has .distcp files but no {_METADATA}: the save did not finish, or a copy left out hidden files"
        )
    catalogue = _Catalogue(folder, verify)
    for rank in ranks:
        file = folder / (_METADATA if rank is None else f"__{rank}{_METADATA}")
        first_bytes(file)
        # A damaged pickle can raise almost anything.
        with reported(f"{file} {_DAMAGED}"):
            catalogue.add(file)
    with reported(f"The metadata of {folder} {_DAMAGED}"):
        root = catalogue.tree()
    contents = contents_of(root, hints, folder, "torch.distributed.checkpoint folder", sorted(catalogue.files))
    return replace(contents, damage=catalogue.damage)


class _Catalogue:
    def __init__(self, folder: Path, verify: bool) -> None:
        self.folder = folder
        self.files: set[Path] = set()
        self.items: list[Item] = []
        self.places: dict[str, Place] = {}
        self.entries: dict[str, Entry] = {}
        self.chunks: dict[str, dict[Shape, Chunk]] = {}
        self.reader = ItemReader(verify)

    def add(self, file: Path) -> None:
        with reading(file) as stream:
            metadata = _fields(unpickle(stream, PLAIN_DATA), "Metadata")
        self.files.add(file)
        items: dict[tuple[str, Shape], Item] = {}
        for index, stored in metadata["storage_data"].items():
            item = self._item(_fields(index, "MetadataIndex"), _fields(stored, "_StorageInfo"), file)
            items[item.key, item.start] = item
            self.files.add(item.file)
        self.items += items.values()
        places = metadata["planner_data"] if isinstance(metadata.get("planner_data"), dict) else {}
        for key, described in metadata["state_dict_metadata"].items():
            self.places[key] = tuple(places.get(key, (key,)))
            if _is_a(described, "BytesStorageMetadata"):
                self.entries.setdefault(key, Unread.of(partial(self.reader.load_object, items[key, ()])))
                continue
            tensor = _fields(described, "TensorStorageMetadata")
            dtype = _dtype(_fields(tensor["properties"], "TensorProperties"))
            self.entries[key] = Patchwork(_sizes(tensor["size"]), dtype, [])
            chunks = self.chunks.setdefault(key, {})
            for chunk in (_fields(each, "ChunkStorageMetadata") for each in tensor["chunks"]):
                start, size = _sizes(chunk["offsets"]), _sizes(chunk["sizes"])
                if all(size) and (key, start) in items:
                    chunks.setdefault(start, Chunk(size, dtype, items[key, start], self.reader))

    def _item(self, index: dict[str, Any], stored: dict[str, Any], listed_in: Path) -> Item:
        file = member(self.folder, stored["relative_path"], listed_in)
        offset, length = _sizes([stored["offset"], stored["length"]])
        transforms = tuple(stored.get("transform_descriptors") or ())
        return Item(index["fqn"], _sizes(index.get("offset") or ()), file, offset, length, transforms)

    def damage(self) -> list[str]:
        return problems_of(partial(self.reader.check, item) for item in self.items)

    def tree(self) -> Any:
        root: dict[Any, Any] = {}
        for key, entry in self.entries.items():
            if isinstance(entry, Patchwork):
                if (whole := Patchwork.of_shards(entry.shape, entry.dtype, self.chunks[key].items())) is None:
                    raise CheckpointError(f"{self.folder}: shards of {key!r} are missing, or they overlap")
                entry = whole
            node = root
            for step in self.places[key][:-1]:
                node = node.setdefault(step, {})
            node[self.places[key][-1]] = entry
        return {key: _restored(node, key) for key, node in root.items()}


def _is_a(node: Any, kind: str) -> bool:
    return isinstance(node, Inert) and node.name.startswith("torch.") and node.name.endswith(f".{kind}")


def _fields(node: Any, kind: str) -> Any:
    """The state of one of torch's own records. Nothing else is allowed where one belongs."""
    if not _is_a(node, kind):
        raise ValueError(f"it has a {getattr(node, 'name', type(node).__name__)} in place of torch's {kind}")
    return node.state


def _dtype(properties: Any) -> torch.dtype:
    # Older releases of torch saved a dict.
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"it has the unknown dtype {getattr(dtype, 'name', dtype)}")
    return dtype


def _sizes(numbers: Any) -> Shape:
    if not are_sizes(list(numbers)):
        raise ValueError(f"{numbers} are not sizes")
    return tuple(numbers)


def _restored(node: Any, name: Any) -> Any:
    """Undoes what flattening did: it left positions in place of lists, and turned the keys of dicts into text."""
    if not isinstance(node, dict):
        return node
    restored = {key: _restored(child, key) for key, child in node.items()}
    if all(isinstance(key, int) for key in restored):
        # An empty dict leaves no item.
        return [restored.get(position, {}) for position in range(max(restored) + 1)]
    if all(_INTEGER.fullmatch(key) for key in restored):
        numbered = {int(key): child for key, child in restored.items()}
        # MultiStepLR calls Counter's methods on its milestones.
        return Counter(numbered) if name == "milestones" else numbered
    return restored
