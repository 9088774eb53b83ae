"""A checkpoint's data file, of which any slice can be verified alone."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.crc import crc32
from tilewright.checkpoint.storage.disk import reading
from tilewright.checkpoint.storage.manifest import MANIFEST
from tilewright.checkpoint.storage.mapped import MappedFile, Stored
from tilewright.checkpoint.storage.streaming import CHUNK_BYTES

_CHUNKS_A_CHECK = 4


class SummedFile(MappedFile):
    """`sums` has a big-endian CRC-32 for each chunk of the data."""

    def __init__(self, path: Path, size: int, data_start: int, header_sum: int, sums: bytes, verify: bool) -> None:
        super().__init__(path, size, data_start)
        if not 8 <= data_start <= size or len(sums) != 4 * -(-(size - data_start) // CHUNK_BYTES):
            raise ValueError(f"the sizes and checksums of {path.name} disagree")
        self._header_sum, self._sums, self._verify = header_sum, sums, verify
        self._verified: set[int] = set()
        self._locks: dict[int, threading.Lock] = {}

    def record(self) -> dict[str, object]:
        """As a manifest lists this file."""
        sizes = {"name": self.path.name, "size": self.size, "header_size": self.data_start}
        return sizes | {"header_crc32": self._header_sum, "chunk_crc32": self._sums.hex()}

    def check_status(self, status: os.stat_result) -> None:
        # A cache such as Hugging Face's makes every file, the manifest too, a link into one folder of blobs.
        homes = (self.path.parent.resolve(), self.path.with_name(MANIFEST).resolve().parent)
        if self.path.resolve().parent not in homes:
            raise CheckpointError(f"{self.path} is a link that leads outside the checkpoint's folder")
        super().check_status(status)

    def check_header(self) -> None:
        self._check_chunks((-1,))

    def checks(self, tensor: Stored, box: Box) -> Sequence[Callable[[], None]]:
        chunks = touched_chunks(tensor, box) if self._verify else ()
        batches = (chunks[start : start + _CHUNKS_A_CHECK] for start in range(0, len(chunks), _CHUNKS_A_CHECK))
        return [self.check_header, *(functools.partial(self._check_chunks, batch) for batch in batches)]

    def problems(self) -> Iterator[str]:
        """Reads the whole file without mapping it, so that a failing disk gives an error and not a signal."""
        try:
            with reading(self.path) as file:
                self.check_status(os.fstat(file.fileno()))
                for chunk in range(-1, len(self._sums) // 4):
                    start, stop = self._span(chunk)
                    if problem := self._problem(chunk, file.read(stop - start)):
                        yield problem
        except CheckpointError as error:
            yield str(error)

    def _check_chunks(self, chunks: Sequence[int]) -> None:
        """Chunk -1 is the header."""
        for chunk in chunks:
            if chunk in self._verified:
                continue
            with self._locks.setdefault(chunk, threading.Lock()):
                if chunk not in self._verified:
                    if problem := self._problem(chunk, self.memory()[slice(*self._span(chunk))]):
                        raise CheckpointError(problem)
                    self._verified.add(chunk)

    def _span(self, chunk: int) -> tuple[int, int]:
        start = self.data_start + chunk * CHUNK_BYTES
        return (0, self.data_start) if chunk < 0 else (start, min(start + CHUNK_BYTES, self.size))

    def _problem(self, chunk: int, data: bytes | memoryview) -> str | None:
        expected = self._header_sum if chunk < 0 else int.from_bytes(self._sums[4 * chunk : 4 * chunk + 4], "big")
        if crc32(data) == expected:
            return None
        start, stop = self._span(chunk)
        part = "its header" if chunk < 0 else f"bytes {start:,} to {stop:,}"
        return f"{self.path} is damaged: the checksum of {part} does not match"


def touched_chunks(tensor: Stored, box: Box) -> Sequence[int]:
    """The chunks that hold a byte of `box`, in order."""
    if box.size == tensor.shape:
        return _chunks_of(tensor.offset, tensor.nbytes)
    starts, length = [tensor.offset], tensor.dtype.itemsize
    stride = length
    # From the innermost axis out, runs of bytes join as long as no chunk fits in the gap between them.
    for whole, first, count in reversed(list(zip(tensor.shape, box.start, box.size, strict=True))):
        if len(starts) == 1 and stride - length < CHUNK_BYTES:
            starts, length = [starts[0] + first * stride], length + (count - 1) * stride
        else:
            starts = [start + index * stride for index in range(first, first + count) for start in starts]
        stride *= whole
    return list(dict.fromkeys(chunk for start in starts for chunk in _chunks_of(start, length)))


def _chunks_of(start: int, length: int) -> range:
    return range(start // CHUNK_BYTES, (start + length - 1) // CHUNK_BYTES + 1)
