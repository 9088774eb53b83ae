"""Tensors that lie in a file, which is mapped when the first of them is read."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.disk import map_file, reading
from tilewright.checkpoint.values import Piece, Values


class MappedFile:
    """A file of `size` bytes whose data follows a header of `data_start` bytes."""

    def __init__(self, path: Path, size: int, data_start: int) -> None:
        self.path, self.size, self.data_start = path.absolute(), size, data_start
        self._memory: memoryview | None = None
        self._mapping = threading.Lock()

    def memory(self) -> memoryview:
        with self._mapping:
            if self._memory is None:
                with reading(self.path) as file:
                    self.check_status(os.fstat(file.fileno()))
                    self._memory = map_file(file, self.size)
            return self._memory

    def check_status(self, status: os.stat_result) -> None:
        if status.st_size != self.size:
            raise CheckpointError(f"{self.path} is damaged: it has {status.st_size:,} bytes, not {self.size:,}")

    def check_header(self) -> None:
        self.memory()

    def checks(self, tensor: Stored, box: Box) -> Sequence[Callable[[], None]]:
        return (self.check_header,)


def map_whole(path: Path) -> memoryview:
    with reading(path) as file:
        return map_file(file, os.fstat(file.fileno()).st_size)


class Stored(Values):
    """A row-major tensor that starts `offset` bytes into the data of `file`."""

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, file: MappedFile, offset: int) -> None:
        super().__init__(shape, dtype)
        self.file, self.offset = file, offset

    def pieces(self, box: Box) -> Iterator[Piece]:
        yield Piece(box, functools.partial(self._view, box), self.file.checks(self, box))

    def _view(self, box: Box) -> Tensor:
        start, width = self.file.data_start + self.offset, self.dtype.itemsize
        memory = self.file.memory()[start : start + self.nbytes]
        if start % width == 0:
            return box.of(torch.frombuffer(memory, dtype=self.dtype).view(self.shape))
        elements = torch.frombuffer(memory, dtype=torch.uint8).view(*self.shape, width)
        wanted = Box((*box.start, 0), (*box.size, width)).of(elements)
        return wanted.clone(memory_format=torch.contiguous_format).view(-1).view(self.dtype).view(box.size)
