"""A data file's bytes as text."""

from __future__ import annotations

import io
from pathlib import Path

from tilewright.recipes.errors import DataError

# Any other legacy encoding passes for Windows-1252: its letters come out wrong, but different ids stay different.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")


def open_text(path: Path) -> io.TextIOWrapper:
    """The file may be compressed, and may be a pipe. An error leaves it to the caller to name the file."""
    # `bench` imports the recipes, and must run without these.
    import chardet
    from xopen import xopen

    try:
        with xopen(io.BytesIO(path.read_bytes()), "rb", threads=0) as file:
            content = file.read()
    except IsADirectoryError:
        raise DataError("it is a folder; name a file in it") from None
    # Each decompressor has error classes of its own.
    except Exception as error:
        raise DataError(f"cannot read it: {getattr(error, 'strerror', None) or error}") from None
    found = chardet.detect(content, include_encodings=_ENCODINGS, max_bytes=len(content) + 1)
    if found["encoding"] is None:
        raise DataError(f"it is {found['mime_type']}, not text; unpack it, or save it as plain text")
    return io.TextIOWrapper(io.BytesIO(content), found["encoding"], errors="surrogateescape")
