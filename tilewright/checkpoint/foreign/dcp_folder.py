"""Folders that torch.distributed.checkpoint wrote. torch reads their metadata with pickle."""

from __future__ import annotations

import re
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from tilewright.checkpoint.boxes import Box, Shape, tile_exactly
from tilewright.checkpoint.contents import Contents, Entry, Opaque
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.foreign.dcp_items import Chunk, Item, LastChunk
from tilewright.checkpoint.foreign.hints import Hints
from tilewright.checkpoint.foreign.layout import contents_of
from tilewright.checkpoint.foreign.signatures import first_bytes, member
from tilewright.checkpoint.foreign.tree import Place
from tilewright.checkpoint.values import Patchwork

_METADATA = ".metadata"
# Ranks that save without collectives each write their own.
_RANK_METADATA = re.compile(r"__(\d+)\.metadata")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")


def is_dcp_file(name: str) -> bool:
    return name == _METADATA or name.endswith(".distcp") or bool(_RANK_METADATA.fullmatch(name))


def read_dcp_folder(folder: Path, names: list[str], hints: Hints) -> Contents:
    ranks: list[int | None] = [None]
    if _METADATA not in names:
        ranks = [int(match[1]) for match in map(_RANK_METADATA.fullmatch, names) if match]
    if not ranks:
        raise CheckpointError(
            f"{folder} has .distcp files but no {_METADATA}: the save did not finish, or a copy left out hidden files"
        )
    catalogue = _Catalogue(folder)
    for rank in ranks:
        file = folder / (_METADATA if rank is None else f"__{rank}{_METADATA}")
        first_bytes(file)
        try:
            catalogue.add(file, rank)
        except CheckpointError:
            raise
        except Exception as error:  # A damaged pickle can raise almost anything.
            raise CheckpointError(f"{file} is truncated or damaged, or torch cannot read it: {error!r}") from error
    return contents_of(catalogue.tree(), hints, folder, "torch.distributed.checkpoint folder", sorted(catalogue.files))


class _Catalogue:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files: set[Path] = set()
        self.places: dict[str, Place] = {}
        self.entries: dict[str, Entry] = {}
        self.chunks: dict[str, dict[Shape, Chunk]] = {}
        self.last = LastChunk()

    def add(self, file: Path, rank: int | None) -> None:
        # This import takes most of a second, and some builds of torch lack it.
        from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata

        reader: Any = FileSystemReader(self.folder)
        metadata = reader.read_metadata(rank=rank)
        self.files.add(file)
        items: dict[tuple[str, Shape], Item] = {}
        for index, stored in metadata.storage_data.items():
            transforms = getattr(stored, "transform_descriptors", None)
            decode = partial(reader.transforms.transform_load_stream, None, transforms) if transforms else None
            item = Item(
                index.fqn, member(self.folder, stored.relative_path, file), stored.offset, stored.length, decode
            )
            items[index.fqn, tuple(index.offset or ())] = item
            self.files.add(item.file)
        places = metadata.planner_data if isinstance(metadata.planner_data, dict) else {}
        for key, described in metadata.state_dict_metadata.items():
            self.places[key] = tuple(places.get(key, (key,)))
            if not isinstance(described, TensorStorageMetadata):
                self.entries.setdefault(key, Opaque(items[key, ()].load))
                continue
            dtype = described.properties.dtype
            self.entries[key] = Patchwork(described.size, dtype, [])
            chunks = self.chunks.setdefault(key, {})
            for chunk in described.chunks:
                start = tuple(chunk.offsets)
                if all(chunk.sizes) and (key, start) in items:
                    chunks.setdefault(start, Chunk(chunk.sizes, dtype, items[key, start], self.last))

    def tree(self) -> Any:
        root: dict[Any, Any] = {}
        for key, entry in self.entries.items():
            if isinstance(entry, Patchwork):
                chunks = self.chunks[key]
                if not tile_exactly((Box(start, chunk.shape) for start, chunk in chunks.items()), entry.shape):
                    raise CheckpointError(f"{self.folder}: shards of {key!r} are missing, or they overlap")
                entry = Patchwork.of_shards(entry.shape, entry.dtype, list(chunks.items()))
            node = root
            for step in self.places[key][:-1]:
                node = node.setdefault(step, {})
            node[self.places[key][-1]] = entry
        return {key: _restored(node, key) for key, node in root.items()}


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
