"""Reads IDX, the array format of MNIST: two zero bytes, a type code, a rank, the sizes, the values; all big-endian."""

from __future__ import annotations

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from tilewright.recipes.errors import DataError

GZIP_MAGIC = b"\x1f\x8b"
# Some servers gzip a .gz file again on the way.
MAX_GZIP_LAYERS = 2
MAX_RANK = 32
ELEMENT_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
# What a failed or unfinished download tends to leave under the right name.
IMPOSTORS = {
    b"PK\x03\x04": "a zip archive; unpack it first",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
    b"<": "a web page; download it again",
}


def read_idx(path: Path) -> np.ndarray:
    """The array in an IDX file, gzipped or not, whatever its name ends in."""
    content = _read_unzipped(path)
    element, shape, start = _parse_header(path, content)
    expected, found = math.prod(shape) * element.itemsize, len(content) - start
    sizes = " x ".join(map(str, shape))
    if found != expected:
        fault = "truncated" if found < expected else "too long"
        raise DataError(
            f"{path} is {fault}: its header promises {sizes} values in {expected} bytes, but {found} follow"
        )
    try:
        return np.frombuffer(content, element, offset=start).reshape(shape).astype(element.newbyteorder("="))
    except ValueError:
        raise DataError(f"{path} has impossible sizes in its header: {sizes}") from None


def _read_unzipped(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        for _ in range(MAX_GZIP_LAYERS):
            if content.startswith(GZIP_MAGIC):
                content = gzip.decompress(content)
    except EOFError:
        raise DataError(f"{path} is truncated: its gzip stream ends early") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise DataError(f"{path} is a damaged gzip file: {error}") from None
    except OSError as error:
        raise DataError(f"{path} cannot be read: {error.strerror}") from None
    return content


def _parse_header(path: Path, content: bytes) -> tuple[np.dtype, tuple[int, ...], int]:
    """The element type, the shape, and the offset of the first value."""
    if not content:
        raise DataError(f"{path} is empty")
    if len(content) < 4 and not any(content[:2]):
        raise DataError(f"{path} is truncated: it ends inside its header")
    if any(content[:2]) or content[2] not in ELEMENT_TYPES or not 0 < content[3] <= MAX_RANK:
        raise DataError(f"{path} is not an IDX file: {_describe_impostor(content)}")
    rank = content[3]
    start = 4 + 4 * rank
    if len(content) < start:
        raise DataError(f"{path} is truncated: it ends inside its header")
    return np.dtype(ELEMENT_TYPES[content[2]]), struct.unpack_from(f">{rank}I", content, 4), start


def _describe_impostor(content: bytes) -> str:
    opening = content[:256].lstrip()
    for signature, description in IMPOSTORS.items():
        if opening.startswith(signature):
            return f"it looks like {description}"
    return f"it starts with the bytes {content[:4].hex(' ')}, where MNIST's files have 00 00 08 03 or 00 00 08 01"
