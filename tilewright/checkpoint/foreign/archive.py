"""The zip archive that torch.save writes, as records that are found, checked and unpacked on demand."""

from __future__ import annotations

import copy
import io
import os
import struct
import threading
import zipfile
from typing import Any

from tilewright.checkpoint.errors import CheckpointError, reported
from tilewright.checkpoint.storage.crc import crc32

PICKLE = "data.pkl"
ZIP_SIGNATURE = b"PK\x03\x04"

# What precedes each record: a signature, and the lengths of its name and its padding.
_LOCAL_HEADER = struct.Struct("<4s22xHH")


class Archive:
    """`label` names it in errors. Without `verify`, no checksum is compared."""

    def __init__(self, memory: memoryview, label: str, verify: bool) -> None:
        self._memory, self._label, self._verify = memory, label, verify
        self._zip = zipfile.ZipFile(io.BufferedReader(_MemoryFile(memory)))
        pickles = [name for name in self._zip.namelist() if name.rpartition("/")[2] == PICKLE]
        if len(pickles) != 1:
            raise CheckpointError(f"{label} is a zip archive, but not one that torch.save wrote. Unpack it first")
        folder = pickles[0].removesuffix(PICKLE)
        self.records = {each.filename.removeprefix(folder): each for each in self._zip.infolist() if not each.is_dir()}
        self._locks = {name: threading.Lock() for name in self.records}
        self._checked: set[str] = set()
        self._unpacked: tuple[str, memoryview] | None = None

    def read(self, name: str) -> memoryview:
        """The bytes of a record, unchecked. They are a view of the file unless it is compressed."""
        record = self.records[name]
        # Each method of compression has errors of its own.
        with reported(f"{self._label} is damaged: cannot read its record {name!r}"):
            return self._view(record) if record.compress_type == zipfile.ZIP_STORED else self._unpack(name)

    def check(self, name: str) -> None:
        with self._locks[name]:
            if name not in self._checked:
                data, expected = self.read(name), self.records[name].CRC
                # torch can be told to compute no checksums, and then writes zero.
                if self._verify and expected and crc32(data) != expected:
                    raise CheckpointError(f"{self._label} is damaged: the checksum of its record {name!r} is wrong")
                self._checked.add(name)

    def checked(self, name: str) -> bytes:
        self.check(name)
        return bytes(self.read(name))

    def _view(self, record: zipfile.ZipInfo) -> memoryview:
        signature, *lengths = _LOCAL_HEADER.unpack_from(self._memory, record.header_offset)
        start = record.header_offset + _LOCAL_HEADER.size + sum(lengths)
        if signature != ZIP_SIGNATURE or start + record.file_size > len(self._memory):
            raise ValueError("it is not where the directory says")
        return self._memory[start : start + record.file_size]

    def _unpack(self, name: str) -> memoryview:
        """Keeps the last record, since a large tensor is asked for one part after another."""
        if (last := self._unpacked) is None or last[0] != name:
            record = copy.copy(self.records[name])
            del record.CRC  # Or zipfile would compare it, whatever `verify` says.
            data = bytearray(self._zip.read(record))
            if len(data) != record.file_size:
                raise ValueError("it is cut short")
            last = self._unpacked = (name, memoryview(data))
        return last[1]


class _MemoryFile(io.RawIOBase):
    """Unlike `BytesIO`, this does not copy the memory."""

    def __init__(self, memory: memoryview) -> None:
        self._memory, self._position = memory, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._memory))[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._memory[self._position : self._position + len(buffer)]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
