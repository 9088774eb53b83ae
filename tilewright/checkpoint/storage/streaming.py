"""Writes tensors a slab at a time, while other threads take the checksums and keep the disk busy."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Iterator

from tilewright.checkpoint.storage.crc import crc32
from tilewright.checkpoint.storage.disk import start_write_back, write_all
from tilewright.checkpoint.values import SLAB_BYTES, Values, as_bytes, slabs
from tilewright.checkpoint.workers import workers

CHUNK_BYTES = 1 << 20
_SMALL_BYTES = 1 << 18
_BLOCKS_AHEAD = 2
_WRITE_BACK_BYTES = 8 << 20


class ChunkSums:
    """The CRC-32 of each chunk of a stream of bytes."""

    def __init__(self) -> None:
        self.sums: list[int] = []
        self._room = 0

    def add(self, data: memoryview) -> None:
        while data:
            if not self._room:
                self.sums.append(0)
                self._room = CHUNK_BYTES
            part, data = data[: self._room], data[self._room :]
            self.sums[-1] = crc32(part, self.sums[-1])
            self._room -= len(part)


def stream(descriptor: int, tensors: Iterable[Values], sums: ChunkSums | None) -> None:
    """Appends the bytes of `tensors` to a file, and adds them to `sums`."""
    sent = position = os.lseek(descriptor, 0, os.SEEK_CUR)
    with workers(most_waiting=_BLOCKS_AHEAD) as summing, workers() as flushing:
        for block in _blocks(tensors):
            if sums is not None:
                summing(functools.partial(sums.add, block))
            write_all(descriptor, block)
            position += len(block)
            if position - sent >= _WRITE_BACK_BYTES:
                # A page that is only partly filled would have to be written twice.
                stop = position - position % CHUNK_BYTES
                flushing(functools.partial(start_write_back, descriptor, sent, stop - sent))
                sent = stop


def _blocks(tensors: Iterable[Values]) -> Iterator[memoryview]:
    """Large slabs as they lie in memory, and small ones joined."""
    joined = bytearray()
    for values in tensors:
        for box in slabs(values):
            data = as_bytes(values.read(box)).numpy().data
            small = len(data) < _SMALL_BYTES
            if small:
                joined += data
            if joined and (not small or len(joined) >= SLAB_BYTES):
                yield memoryview(joined)
                joined = bytearray()
            if not small:
                yield data
    if joined:
        yield memoryview(joined)
