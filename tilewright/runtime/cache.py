"""Files that are costly to make, kept between runs. A damaged entry counts as missing."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import shutil
import stat
import tempfile
import warnings
from multiprocessing.util import Finalize
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilewright").absolute()


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def find(name: str) -> tuple[Path, bytes] | None:
    if found := _read(directory(), name):
        return found
    try:
        return _read(_stand_in(), name) if _is_private(_stand_in()) else None
    except OSError:
        return None


def store(name: str, content: bytes) -> Path:
    """Write `content`, then its digest. Other processes see the whole file or none of it."""
    sealed = content + _digest(name, content)
    try:
        return replace_file(directory() / name, sealed)
    except OSError as error:
        folder = _writable_stand_in()
        _warn_once(directory(), error.strerror, folder)
        return replace_file(folder / name, sealed)


def replace_file(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def _read(folder: Path, name: str) -> tuple[Path, bytes] | None:
    path = folder / name
    try:
        sealed = path.read_bytes()
    except OSError:
        return None
    content = sealed[:-_DIGEST_BYTES]
    return (path, content) if sealed[-_DIGEST_BYTES:] == _digest(name, content) else None


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _stand_in() -> Path:
    """Its name is fixed, so that later runs and each epoch's DataLoader workers find what was stored."""
    return Path(tempfile.gettempdir(), f"tilewright-{os.geteuid()}-{key(directory())[:8]}")


def _is_private(folder: Path) -> bool:
    """Entries are code that we run, and anyone could have made a folder of that name."""
    status = folder.lstat()
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o077


def _writable_stand_in() -> Path:
    with contextlib.suppress(FileExistsError):
        _stand_in().mkdir(mode=0o700)
    return _stand_in() if _is_private(_stand_in()) else _passing_folder(os.getpid())


@functools.cache
def _passing_folder(process: int) -> Path:
    folder = tempfile.mkdtemp(prefix="tilewright-")
    # Unlike `atexit`, this also runs in a worker that multiprocessing forked, and only in the process that set it.
    Finalize(None, shutil.rmtree, (folder,), {"ignore_errors": True}, exitpriority=0)
    return Path(folder)


@functools.cache
def _warn_once(unwritable: Path, reason: str | None, stand_in: Path) -> None:
    warnings.warn(
        f"Cannot write to {unwritable} ({reason}), so compiled kernels are kept in {stand_in} for now. "
        "Set TILEWRIGHT_CACHE_DIR to a writable folder.",
        stacklevel=1,
    )
