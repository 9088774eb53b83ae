"""A data file's bytes as text."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from pathlib import Path

from tilewright.recipes.errors import DataError

_UNICODE = ("utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_UNDECODED = re.compile("[\udc80-\udcff]")
# xopen takes whatever starts with these three letters for bzip2.
_FALSE_BZIP2 = re.compile(rb"BZh(?!\d1AY&SY)")


def read_lines(path: Path) -> Iterator[str]:
    """The file may be compressed, and may be a pipe. An error leaves it to the caller to name the file."""
    # `bench` imports the recipes, and must run without these.
    import chardet
    from xopen import xopen

    try:
        if not _FALSE_BZIP2.match(content := path.read_bytes()):
            with xopen(io.BytesIO(content), "rb", threads=0) as file:
                content = file.read()
    except IsADirectoryError:
        raise DataError("it is a folder; name a file in it") from None
    # Each decompressor has error classes of its own.
    except Exception as error:
        raise DataError(f"cannot read it: {getattr(error, 'strerror', None) or error}") from None
    found = chardet.detect(content, include_encodings=_UNICODE, no_match_encoding="utf-8")
    if found["encoding"] is None and b"\0" in content:
        raise DataError(f"it is {found['mime_type']}, not text; unpack it, or save it as plain text")
    for line in io.TextIOWrapper(io.BytesIO(content), found["encoding"] or "utf-8", errors="surrogateescape"):
        # Joined files change encoding midway. Other legacy ones get wrong letters here, but their ids stay apart.
        if _UNDECODED.search(line):
            line = line.encode(errors="surrogateescape").decode("cp1252", errors="surrogateescape")
        yield line.removeprefix("\ufeff")
