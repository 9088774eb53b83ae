"""A data file's bytes as text."""

from __future__ import annotations

import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright.recipes.errors import DataError

_UNICODE = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_UNDECODED = re.compile("[\udc80-\udcff]")
# xopen takes whatever starts with these three letters for bzip2.
_FALSE_BZIP2 = re.compile(rb"BZh(?!\d1AY&SY)")
_START_BYTES = 2**18


def read_lines(path: Path) -> Iterator[str]:
    """Streams a file, which may be compressed, and may be a pipe. An error leaves it to the caller to name the file."""
    # `bench` imports the recipes, and must run without this.
    import chardet

    with _unpacked(path) as file:
        start = file.peek()
        found = chardet.detect(start, include_encodings=_UNICODE, no_match_encoding="utf-8")
        if found["encoding"] is None and b"\0" in start:
            raise DataError(f"it is {found['mime_type']}, not text; unpack it, or save it as plain text")
        with io.TextIOWrapper(file, found["encoding"] or "utf-8", errors="surrogateescape") as text:
            for line in text:
                yield line if line.isascii() else _mended(line)


def _mended(line: str) -> str:
    # Joined files change encoding midway. Other legacy ones get wrong letters here, but their ids stay apart.
    if _UNDECODED.search(line):
        line = line.encode(errors="surrogateescape").decode("cp1252", errors="surrogateescape")
    return line.removeprefix("\ufeff")


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[io.BufferedReader]:
    from xopen import xopen

    try:
        # Through a descriptor the file has no name, so that its content decides how it is unpacked.
        with path.open("rb") as named, _with_long_peek(open(os.dup(named.fileno()), "rb")) as file:
            if _FALSE_BZIP2.match(file.peek()):
                yield file
            else:
                with _with_long_peek(xopen(file, "rb", threads=0)) as unpacked:
                    yield unpacked
    except (DataError, UnicodeError):
        raise
    except IsADirectoryError:
        raise DataError("it is a folder; name a file in it") from None
    # Each decompressor has error classes of its own.
    except Exception as error:
        raise DataError(f"cannot read it: {getattr(error, 'strerror', None) or error}") from None


def _with_long_peek(file: Any) -> io.BufferedReader:
    """`peek` then shows the whole start of the file, however little a pipe gives at a time."""
    return io.BufferedReader(file, _START_BYTES)
