"""One safetensors file: eight bytes of length, a JSON header, then the tensors with no gaps."""

from __future__ import annotations

import contextlib
import json
import math
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.disk import explained, make_folder, reading, sync_folder, write_all, writing
from tilewright.checkpoint.storage.mapped import MappedFile, Stored
from tilewright.checkpoint.storage.streaming import stream
from tilewright.checkpoint.values import Values

METADATA_KEY = "__metadata__"
MAX_HEADER_BYTES = 100_000_000  # The safetensors library's own limit.
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F4": torch.float4_e2m1fn_x2,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
# The format lacks these. A checkpoint, whose manifest has the true dtype, stores them with a last axis of two.
PAIRED_DTYPES = {torch.complex128: "F64", torch.complex32: "F16"}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Layout(NamedTuple):
    """`offsets` is in the order of the file, and counts from the end of `header`."""

    header: bytes
    offsets: dict[str, int]


def read_safetensors(path: Path) -> tuple[dict[str, Values], dict[str, str]]:
    """The tensors and the metadata. Only the header is read."""
    with reading(path) as file:
        status = os.fstat(file.fileno())
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if prefix == b"version " and file.read(15) == b"https://git-lfs":
            raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`")
        if length > min(MAX_HEADER_BYTES, status.st_size - 8):
            raise CheckpointError(
                f"{path} is not a safetensors file, or is cut short: it has {status.st_size:,} bytes and claims a "
                f"header of {length:,} (the limit is {MAX_HEADER_BYTES:,})"
            )
        text = file.read(length)
    try:
        return _parse(text, _Unchanged(path, status, 8 + length))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not a valid safetensors file: {error}") from error


def write_safetensors(path: Path, tensors: Mapping[str, Values], metadata: Mapping[str, str]) -> None:
    """Replaces `path` atomically and durably."""
    for name, values in tensors.items():
        if values.dtype in PAIRED_DTYPES:
            raise CheckpointError(f"{name!r} is {values.dtype}, which safetensors cannot store")
    layout = lay_out(tensors, metadata)
    temporary = path.parent / f".tilewright-{secrets.token_hex(8)}.tmp"
    with explained("write", path):
        make_folder(path.parent)
        try:
            with writing(temporary) as descriptor:
                write_all(descriptor, layout.header)
                stream(descriptor, (tensors[name] for name in layout.offsets), None)
            os.replace(temporary, path)
        except BaseException:
            with contextlib.suppress(OSError):
                temporary.unlink()
            raise
        sync_folder(path.parent)


def lay_out(tensors: Mapping[str, Values], metadata: Mapping[str, str]) -> Layout:
    """Wide dtypes come first, which aligns every tensor."""
    if METADATA_KEY in tensors:
        raise CheckpointError(f"safetensors reserves the key {METADATA_KEY!r}")
    if not all(isinstance(text, str) for text in (*tensors, *metadata, *metadata.values())):
        raise CheckpointError("The keys and the metadata of a safetensors file must be strings")
    header: dict[str, Any] = {METADATA_KEY: dict(metadata)} if metadata else {}
    offsets, end = {}, 0
    for name, values in sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize):
        offsets[name], end = end, end + values.nbytes
        code, shape = header_type(name, values)
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [offsets[name], end]}
    try:
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        nearby = error.object[max(error.start - 30, 0) : error.end + 30]
        raise CheckpointError(f"A key or the metadata is not valid Unicode, near {nearby!r}") from error
    text += b" " * (-(8 + len(text)) % 64)
    if len(text) > MAX_HEADER_BYTES:
        raise CheckpointError(f"{len(tensors):,} keys need a header above the limit of {MAX_HEADER_BYTES:,} bytes")
    return Layout(len(text).to_bytes(8, "little") + text, offsets)


def header_type(name: str, values: Values) -> tuple[str, list[int]]:
    """The dtype and shape as a header gives them."""
    shape = list(values.shape)
    if values.dtype in PAIRED_DTYPES:
        return PAIRED_DTYPES[values.dtype], [*shape, 2]
    if values.dtype not in _CODES or (_CODES[values.dtype] == "F4" and not shape):
        raise CheckpointError(f"{name!r} is {values.dtype} of shape {shape}, which safetensors cannot store")
    if _CODES[values.dtype] == "F4":
        shape[-1] *= 2
    return _CODES[values.dtype], shape


def are_sizes(numbers: object) -> bool:
    """Whether this is a list of counts that torch could take as a shape."""
    if type(numbers) is not list or len(numbers) > 64 or not all(type(n) is int and n >= 0 for n in numbers):
        return False
    return math.prod(filter(None, numbers)) < 2**63


class _Unchanged(MappedFile):
    """Refuses a file that was replaced after its header was read."""

    def __init__(self, path: Path, status: os.stat_result, data_start: int) -> None:
        super().__init__(path, status.st_size, data_start)
        self._modified = status.st_mtime_ns

    def check_status(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise CheckpointError(f"{self.path} changed while it was being read")


def _parse(text: bytes, file: MappedFile) -> tuple[dict[str, Values], dict[str, str]]:
    header = json.loads(text.decode(), object_pairs_hook=_without_repeats)
    if not isinstance(header, dict):
        raise ValueError("its header is not a JSON object")
    metadata = header.pop(METADATA_KEY, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise ValueError("its metadata is not a map of strings")
    tensors = {name: _tensor(name, entry, file) for name, entry in header.items()}
    end = 0
    for offset, nbytes, name in sorted((each.offset, each.nbytes, name) for name, each in tensors.items()):
        if offset != end:
            raise ValueError(f"{name!r} starts at byte {offset:,}, but the tensor before it ends at {end:,}")
        end += nbytes
    if file.data_start + end != file.size:
        raise ValueError(f"it has {file.size:,} bytes, but its header describes {file.data_start + end:,}")
    return dict(tensors), metadata


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"its header has {key!r} twice")
        found[key] = value
    return found


def _tensor(name: str, entry: Any, file: MappedFile) -> Stored:
    match entry:
        case {"dtype": str(code), "shape": shape, "data_offsets": [int(start), int(stop)]} if are_sizes(shape):
            if code not in DTYPES:
                raise ValueError(f"{name!r} has the dtype {code!r}, which torch lacks")
            if code == "F4":
                if not shape or shape[-1] % 2:
                    raise ValueError(f"{name!r} is F4 of shape {shape}, and torch packs those in pairs")
                shape[-1] //= 2
            tensor = Stored(shape, DTYPES[code], file, start)
            if stop - start != tensor.nbytes:
                raise ValueError(f"{name!r} needs {tensor.nbytes:,} bytes and is given {stop - start:,}")
            return tensor
    raise ValueError(f"{name!r} lacks a valid dtype, shape or data_offsets")
