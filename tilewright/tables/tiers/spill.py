"""The memory of a cold tier: the host's own, or that of files in a folder."""

from __future__ import annotations

import contextlib
import math
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import torch
from torch import Tensor

from tilewright.common.mapping import map_descriptor
from tilewright.common.tensors import flat_bytes
from tilewright.tables.directory import filled, lengthened
from tilewright.tables.moves import SLAB_BYTES, bytes_a_row, copy_rows


class _OpenFile:
    """Closes a file when the last column in it is gone."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.descriptor = file, file.fileno()

    def __del__(self) -> None:
        self._file.close()


class Column(NamedTuple):
    """A tensor that can be lengthened. One in a `file` then stays where it is."""

    tensor: Tensor
    file: _OpenFile | None = None


@dataclass(frozen=True)
class Spill:
    """The files have no names. So no other table can open them, and they go with the process however it ends."""

    folder: Path | None

    @classmethod
    def to(cls, place: object) -> Spill:
        if isinstance(place, torch.device | str) and str(place) == "cpu":
            return cls(None)
        is_gpu = isinstance(place, str) and place.partition(":")[0] == "cuda"
        if not isinstance(place, str | os.PathLike) or is_gpu or not os.fspath(place):
            raise ValueError(f"spill_to must be 'cpu' or the path of a folder, not {place!r}")
        return cls(Path(place).expanduser().absolute())

    def __str__(self) -> str:
        return str(self.folder or "cpu")

    def column(self, shape: Sequence[int], dtype: torch.dtype) -> Column:
        """Of zeros."""
        if self.folder is None or not math.prod(shape):
            return Column(filled(tuple(shape), 0, dtype, "cpu"))
        with self._explained():
            self.folder.mkdir(parents=True, exist_ok=True)
            return _mapped(_OpenFile(tempfile.TemporaryFile(buffering=0, dir=self.folder)), shape, dtype)

    def lengthened(self, column: Column, rows: int) -> Column:
        if column.file is None:
            return Column(lengthened(column.tensor, rows))
        with self._explained():
            return _mapped(column.file, (rows, *column.tensor.shape[1:]), column.tensor.dtype)

    def write(self, column: Column, places: Tensor, source: Tensor, source_rows: Tensor) -> None:
        """Copies rows to ascending places that lie close together.

        A file is written by blocks, each with the rows between the places as they were. Through the mapping, every page
        that the system has written out since would fault, which takes many times as long.
        """
        if column.file is None:
            copy_rows(source, source_rows, column.tensor, places)
            return
        row_bytes = bytes_a_row(column.tensor)
        buffer = column.tensor.new_empty(max(1, SLAB_BYTES // row_bytes), column.tensor.shape[1])
        counts = (places // len(buffer)).unique_consecutive(return_counts=True)[1].tolist()
        for own, rows in zip(places.split(counts), source_rows.split(counts), strict=True):
            first, stop = int(own[0]), int(own[-1]) + 1
            block = buffer[: stop - first]
            if len(own) == len(block) and source.is_cpu:
                torch.index_select(source, 0, rows, out=block)
            else:
                copy_rows(source, rows, block.copy_(column.tensor[first:stop]), own - first)
            with self._explained():
                _write_at(column.file.descriptor, flat_bytes(block).numpy().data, first * row_bytes)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                error.errno,
                f"A HashEmbedding cannot keep its rows in {self.folder}: {error.strerror}. The table has lost nothing",
            ) from error


def _write_at(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def _mapped(file: _OpenFile, shape: Sequence[int], dtype: torch.dtype) -> Column:
    size = math.prod(shape) * dtype.itemsize
    # Without its blocks, a write to the mapping on a full disk would kill the process.
    os.posix_fallocate(file.descriptor, 0, size)
    memory = map_descriptor(file.descriptor, size, mmap.MAP_SHARED)
    return Column(torch.frombuffer(memory, dtype=dtype).view(*shape), file)


class ForkGuard:
    """A forked process shares the files of its parent. It must never write to them, nor trust them once that has."""

    def __init__(self, spill: Spill) -> None:
        self._process = None if spill.folder is None else os.getpid()
        self._shared_writes, self._known_writes = memoryview(mmap.mmap(-1, 8)).cast("Q"), 0

    @property
    def is_inherited(self) -> bool:
        return self._process not in (None, os.getpid())

    def before_write(self) -> None:
        if self.is_inherited:
            raise _stale()
        if self._process is not None:
            self._known_writes = self._shared_writes[0] = self._shared_writes[0] + 1

    def check_unwritten(self) -> None:
        if self._shared_writes[0] != self._known_writes:
            raise _stale()


def _stale() -> RuntimeError:
    return RuntimeError(
        "This process was forked with a HashEmbedding that spills to files, and its parent has changed them since. "
        "Load the table from a checkpoint here, or use spill_to='cpu'"
    )
