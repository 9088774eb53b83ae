"""Files that are costly to make, kept between runs. A damaged entry counts as missing."""

from __future__ import annotations

import atexit
import functools
import hashlib
import os
import shutil
import tempfile
import warnings
from pathlib import Path

_DIGEST_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    if chosen := os.environ.get("TILEWRIGHT_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tilewright").absolute()


def key(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def find(name: str) -> tuple[Path, bytes] | None:
    path = directory() / name
    try:
        sealed = path.read_bytes()
    except OSError:
        return None
    content = sealed[:-_DIGEST_BYTES]
    return (path, content) if sealed[-_DIGEST_BYTES:] == _digest(name, content) else None


def store(name: str, content: bytes) -> Path:
    """Write `content`, then its digest. Other processes see the whole file or none of it."""
    sealed = content + _digest(name, content)
    try:
        return replace_file(directory() / name, sealed)
    except OSError as error:
        return replace_file(_stand_in(directory(), error.strerror, os.getpid()) / name, sealed)


def replace_file(path: Path, content: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    return path


def _digest(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


@functools.cache
def _stand_in(unwritable: Path, reason: str | None, process: int) -> Path:
    warnings.warn(
        f"Cannot write to {unwritable} ({reason}), so kernels are compiled again in each run. "
        "Set TILEWRIGHT_CACHE_DIR to a writable folder.",
        stacklevel=1,
    )
    folder = tempfile.mkdtemp(prefix="tilewright-")

    @atexit.register
    def remove() -> None:
        # A forked child inherits exit handlers, and must leave its parent's folder alone.
        if os.getpid() == process:
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)
