"""The items of a torch.distributed.checkpoint folder. Each is a torch.save archive somewhere inside a larger file."""

from __future__ import annotations

import io
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.foreign.signatures import first_bytes
from tilewright.checkpoint.foreign.torch_file import load_safely
from tilewright.checkpoint.values import Piece, Values

_BLOCK = 1 << 20


@dataclass(frozen=True)
class Item:
    """`decode` undoes the compression or the like that the writer applied, if any."""

    key: str
    file: Path
    offset: int
    length: int
    decode: Callable[[IO[bytes]], IO[bytes]] | None

    @property
    def label(self) -> str:
        return f"{self.key!r} in {self.file}"

    def load(self, verify: bool) -> Any:
        first_bytes(self.file)
        try:
            with self.file.open("rb", buffering=0) as file:
                size, end = os.fstat(file.fileno()).st_size, self.offset + self.length
                if size < end:
                    raise CheckpointError(f"{self.file} is truncated: it has {size} bytes; {self.key!r} ends at {end}")
                stream: IO[bytes] = io.BufferedReader(_Window(file.fileno(), self.offset, self.length))
                if self.decode:
                    stream = io.BytesIO(self.decode(stream).read(-1))
                if verify:
                    _compare_checksums(stream)
                return load_safely(stream, self.label)
        except CheckpointError:
            raise
        except Exception as error:  # zipfile and the decoders have errors of many types.
            raise CheckpointError(f"{self.label} is damaged or unreadable: {error}") from error


def _compare_checksums(stream: IO[bytes]) -> None:
    with zipfile.ZipFile(stream) as archive:
        # torch can be told to compute none, and then writes zero.
        for record in (record for record in archive.infolist() if record.CRC):
            with archive.open(record) as data:
                while data.read(_BLOCK):
                    pass
    stream.seek(0)


class _Window(io.RawIOBase):
    """A range of an open file, as a file of its own."""

    def __init__(self, descriptor: int, offset: int, length: int) -> None:
        self.descriptor, self.offset, self.length, self.position = descriptor, offset, length, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self.position = max(0, offset + (0, self.position, self.length)[whence])
        return self.position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self.length - self.position)]
        count = os.preadv(self.descriptor, [view], self.offset + self.position)
        self.position += count
        return count


class LastChunk:
    """Keeps the chunk that was read last, since a split asks for one part of it after another."""

    held: tuple[Item, Tensor] | None = None


class Chunk(Values):
    def __init__(self, shape: Sequence[int], dtype: torch.dtype, item: Item, last: LastChunk) -> None:
        super().__init__(shape, dtype)
        self.item, self.last, self.checked = item, last, False

    def pieces(self, box: Box) -> Iterator[Piece]:
        yield Piece(box, lambda: box.of(self._tensor()), (self._check,))

    def _check(self) -> None:
        if not self.checked:
            self._load(verify=True)
            self.checked = True

    def _tensor(self) -> Tensor:
        held = self.last.held
        if held and held[0] is self.item:
            return held[1]
        del held
        return self._load(verify=False)

    def _load(self, *, verify: bool) -> Tensor:
        self.last.held = None
        tensor = self.item.load(verify)
        if not isinstance(tensor, Tensor) or (tensor.shape, tensor.dtype) != (self.shape, self.dtype):
            raise CheckpointError(
                f"{self.item.label} is not the {self.dtype} tensor of shape {self.shape} that the metadata describes"
            )
        tensor = tensor.detach()
        self.last.held = (self.item, tensor)
        return tensor
