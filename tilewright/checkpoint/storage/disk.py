"""The few system calls that reading, locking and durable writing rest on."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import itertools
import mmap
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from tilewright.checkpoint.errors import CheckpointError
from tilewright.common.mapping import map_descriptor

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)
_SYNC_FILE_RANGE_WRITE = 2

_libc = ctypes.CDLL(None, use_errno=True)


@contextlib.contextmanager
def explained(action: str, path: Path) -> Iterator[None]:
    """Turns an OSError into a CheckpointError."""
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Cannot {action} {path}: {error.strerror or error}") from error


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Opens a regular file. A named pipe in its place is refused, where a plain `open` would hang."""
    with explained("read", path):
        try:
            with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:
                if not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                    raise CheckpointError(f"{path} is not a regular file")
                yield file
        except FileNotFoundError as error:
            raise CheckpointError(f"{path} is missing") from error


def map_file(file: BinaryIO, size: int) -> memoryview:
    """A copy-on-write mapping that lasts as long as any view of it."""
    return map_descriptor(file.fileno(), size, mmap.MAP_PRIVATE | _MAP_NORESERVE)


def write_all(descriptor: int, data: bytes | bytearray | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def start_write_back(descriptor: int, start: int, length: int) -> None:
    """Lets the disk work while later bytes are produced. Only a hint: `fsync` reports any failure."""
    if call := getattr(_libc, "sync_file_range", None):
        call(descriptor, ctypes.c_int64(start), ctypes.c_int64(length), _SYNC_FILE_RANGE_WRITE)


@contextlib.contextmanager
def writing(path: Path, flags: int = os.O_CREAT | os.O_EXCL) -> Iterator[int]:
    """The descriptor of a file, by default a new one, whose contents are on the disk when the block ends."""
    descriptor = os.open(path, os.O_WRONLY | flags, 0o666)
    try:
        yield descriptor
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_folder(folder: Path) -> None:
    try:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except PermissionError:
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a folder at all.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> list[Path]:
    """Creates `folder` and its parents durably, and returns those that were new, innermost first."""
    new = list(itertools.takewhile(lambda each: not each.exists(), [folder, *folder.parents]))
    for each in reversed(new):
        each.mkdir(exist_ok=True)
        sync_folder(each.parent)
    return new


def remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


class FolderLock:
    """Admits one writer at a time. Taking it makes the folder; `new_folders` lists those made, innermost first."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self.new_folders: list[Path] = []

    @property
    def is_held(self) -> bool:
        return self._descriptor is not None

    def take(self) -> None:
        """Waits for any other writer. One that fails may take the folder away with it."""
        while True:
            self.new_folders += make_folder(self._folder)
            with contextlib.suppress(FileNotFoundError):
                self._descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
                try:
                    fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                except OSError:
                    # Some network file systems cannot lock a folder.
                    return
                if os.path.samestat(os.fstat(self._descriptor), os.stat(self._folder)):
                    return
            self.release()

    def release(self) -> None:
        if self._descriptor is not None:
            # Closing alone would leave the lock with any child that was forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)
