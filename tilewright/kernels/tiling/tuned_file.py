"""The file of tuned tiles. It knows nothing of what an entry means."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tilewright.common.errors import TilewrightError
from tilewright.runtime import cache

VARIABLE = "TILEWRIGHT_TILES"
VERSION = 1
_OFF = ("off", "0", "no", "none", "false")


class TunedTilesError(TilewrightError):
    """The file of tuned tiles, or an entry of it, cannot be used."""


def location() -> Path | None:
    """None if tuned tiles are switched off."""
    chosen = os.environ.get(VARIABLE, "").strip()
    if chosen.lower() in _OFF:
        return None
    return Path(os.path.expanduser(chosen)).absolute() if chosen else cache.directory() / "tiles.json"


def required_location() -> Path:
    if (path := location()) is None:
        raise TunedTilesError(f"{VARIABLE} switches tuned tiles off; unset it, or set it to the path of a file")
    return path


def read(path: Path) -> list[Any]:
    """The entries, unchecked. A missing or empty file has none."""

    def unreadable(reason: str) -> TunedTilesError:
        return TunedTilesError(
            f"cannot read tuned tiles from {path}: {reason}. Repair or delete it, or set {VARIABLE} to another file"
        )

    try:
        if path.exists() and not path.is_file():
            raise TunedTilesError(f"{path} is not a regular file; set {VARIABLE} to a file for tuned tiles, or to off")
        content = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise unreadable(error.strerror or str(error)) from None
    if not content.strip():
        return []
    try:
        # Given bytes, the parser finds the encoding and skips a byte order mark.
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise unreadable(f"it is not JSON ({error})") from None
    if isinstance(document, dict) and document.get("version", VERSION) != VERSION:
        raise unreadable(f"its version is {document['version']!r}, and this Tilewright reads version {VERSION}")
    if not isinstance(document, dict) or "version" not in document or not isinstance(document.get("winners"), list):
        raise unreadable('it must be an object with a "version" and a list of "winners"')
    entries: list[Any] = document["winners"]
    return entries


@contextmanager
def editing(path: Path) -> Iterator[list[Any]]:
    """The entries, to be changed in place. Other writers wait, and readers see the old file or the new."""
    with _locked(path) as real:
        entries = read(path)
        yield entries
        lines = ",\n".join(f"  {json.dumps(entry)}" for entry in entries)
        cache.replace_file(real, f'{{"version": {VERSION}, "winners": [\n{lines}\n]}}\n'.encode())


def check_editable(path: Path) -> None:
    """Raise now what `editing` would raise later."""
    read(path)
    with _locked(path):
        pass


@contextmanager
def _locked(path: Path) -> Iterator[Path]:
    """Gives the file behind any link, since replacing the link would part it from those who share the file."""
    real = Path(os.path.realpath(path))
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        if not os.access(real.parent, os.W_OK) or (real.exists() and not os.access(real, os.W_OK)):
            raise PermissionError("it is read-only")
        # The file itself is replaced by each write, so it cannot carry the lock.
        with open(real.with_name(f".{real.name}.lock"), "a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield real
    except OSError as error:
        reason = f"{error.filename} is not a folder" if isinstance(error, FileExistsError) else error.strerror or error
        raise TunedTilesError(
            f"cannot write tuned tiles to {path}: {reason}. Set {VARIABLE} to a writable file"
        ) from None
