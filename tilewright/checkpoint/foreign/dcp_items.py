"""The items of a torch.distributed.checkpoint folder.

Each is a torch.save archive somewhere inside a larger file. In the safetensors variant, the tensors of a file share one
safetensors image instead, which follows its other items.
"""

from __future__ import annotations

import functools
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from tilewright.checkpoint.boxes import Box, Shape
from tilewright.checkpoint.errors import CheckpointError, reported
from tilewright.checkpoint.foreign.archive import ZIP_SIGNATURE
from tilewright.checkpoint.foreign.damage import check_archive
from tilewright.checkpoint.foreign.dcp_shards import saved_offsets
from tilewright.checkpoint.foreign.signatures import first_bytes
from tilewright.checkpoint.foreign.torch_file import load_archive
from tilewright.checkpoint.storage.mapped import map_whole
from tilewright.checkpoint.storage.safetensors_file import read_embedded
from tilewright.checkpoint.values import Piece, Values


@dataclass(frozen=True)
class Item:
    """`start` is a chunk's position in its tensor. `transforms` name the compression or the like, if any."""

    key: str
    start: Shape
    file: Path
    offset: int
    length: int
    transforms: tuple[str, ...]

    @property
    def label(self) -> str:
        return f"{self.key!r} in {self.file}"


class ItemReader:
    """Opens each file once, when the first of its items is wanted."""

    def __init__(self, verify: bool) -> None:
        self._verify = verify
        self._memory = functools.cache(_map)
        self._image = functools.cache(_read_image)
        # A split asks for one part of a chunk after another.
        self.load_tensor = functools.lru_cache(maxsize=1)(self._load_tensor)

    def load_object(self, item: Item, verify: bool = True) -> Any:
        return load_archive(self._archive(item), item.label, verify and self._verify)

    def check(self, item: Item) -> None:
        if self._is_archive(item):
            check_archive(self._archive(item), item.label)
        else:
            self._image(item.file, item.offset)

    def _load_tensor(self, item: Item) -> Any:
        if self._is_archive(item):
            return self.load_object(item)
        return self._image(item.file, item.offset).get((item.key, item.start))

    def _is_archive(self, item: Item) -> bool:
        """The metadata does not say which variant was saved."""
        head = self._memory(item.file)[item.offset :][: len(ZIP_SIGNATURE)]
        return bool(item.transforms) or ZIP_SIGNATURE.startswith(head)

    def _archive(self, item: Item) -> memoryview:
        memory, end = self._memory(item.file), item.offset + item.length
        if len(memory) < end:
            raise CheckpointError(f"{item.file} is truncated: it has {len(memory)} bytes; {item.key!r} ends at {end}")
        return _decoded(item, memory[item.offset : end]) if item.transforms else memory[item.offset : end]


def _map(file: Path) -> memoryview:
    first_bytes(file)
    return map_whole(file)


def _read_image(file: Path, offset: int) -> dict[tuple[str, Shape], Values]:
    tensors, metadata = read_embedded(file, offset)
    return {(key, start): tensors[key] for key, start in saved_offsets(tensors, metadata, file).items()}


def _decoded(item: Item, data: memoryview) -> memoryview:
    # This import takes most of a second, and some builds of torch lack it.
    from torch.distributed.checkpoint import FileSystemReader

    reader: Any = FileSystemReader(item.file.parent)
    with reported(f"{item.label} is damaged or unreadable"):
        stream = reader.transforms.transform_load_stream(None, item.transforms, io.BytesIO(data))
        return memoryview(bytearray(stream.read(-1)))


class Chunk(Values):
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, item: Item, reader: ItemReader) -> None:
        super().__init__(shape, dtype)
        self._item, self._reader, self._checked = item, reader, False

    def pieces(self, box: Box) -> Iterator[Piece]:
        yield Piece(box, lambda: self._stored().read(box, verify=False), (self._check,))

    def _check(self) -> None:
        if not self._checked:
            for piece in self._stored().pieces(Box.whole(self.shape)):
                piece.verify()
            self._checked = True

    def _stored(self) -> Values:
        stored = self._reader.load_tensor(self._item)
        if not isinstance(stored, Values) or (stored.shape, stored.dtype) != (self.shape, self.dtype):
            raise CheckpointError(
                f"{self._item.label} is not the {self.dtype} tensor of shape {self.shape} that the metadata describes"
            )
        return stored
