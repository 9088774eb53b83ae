"""The lines of a text file, however it was compressed and encoded."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from tilewright.recipes.errors import DataError

_SAMPLE_BYTES = 4096
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    b"\x1f\x8b": gzip.open,
    b"\xfd7zXZ": lzma.open,
    **{b"BZh%d1AY&SY" % level: bz2.open for level in range(1, 10)},
}
_OTHER_KINDS = {b"PK\x03\x04": "a zip archive or an Excel workbook", b"PAR1": "Parquet", b"\xd0\xcf\x11": "a workbook"}
# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_lines(path: Path) -> Generator[str]:
    """Reads once and never seeks, so a pipe will do. Bytes that are not UTF-8 are taken for Windows-1252."""
    try:
        with path.open("rb") as file:
            start = file.peek(_SAMPLE_BYTES)
            stream = next((opener(file) for magic, opener in _COMPRESSIONS.items() if start.startswith(magic)), file)
            encoding = _encoding_of(stream.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES], path)
            errors = "surrogateescape" if encoding == "utf-8" else "strict"
            with io.TextIOWrapper(stream, encoding, errors) as text:
                for line in text:
                    yield line if line.isascii() else _repaired(line)
    except IsADirectoryError:
        raise DataError(f"{path} is a folder; name the file of ratings in it") from None
    except UnicodeError as error:
        raise DataError(f"{path} is not valid text: {error}") from None
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def _encoding_of(start: bytes, path: Path) -> str:
    if kind := next((kind for magic, kind in _OTHER_KINDS.items() if start.startswith(magic)), None):
        raise DataError(f"{path} is {kind}; give the ratings as a text file, such as CSV")
    if encoding := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return encoding
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 4 and min(even, odd) < max(even, odd) / 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    if even or odd:
        raise DataError(f"{path} is not a text file; give the ratings as text, such as CSV")
    return "utf-8"


def _repaired(line: str) -> str:
    try:
        line.encode()
    except UnicodeEncodeError:
        line = line.encode(errors="surrogateescape").decode("cp1252", errors="surrogateescape")
    # Files that were joined have a byte order mark in the middle too.
    return line.removeprefix("\ufeff")
