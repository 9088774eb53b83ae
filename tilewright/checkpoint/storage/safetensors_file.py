"""One safetensors file: eight bytes of length, a JSON header, then the tensors with no gaps.

The library parses headers. The bytes are ours to handle, since it neither writes a tensor slab by slab nor tells where
one lies, which checksums of a slice need.
"""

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
from safetensors import SafetensorError, safe_open

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.disk import explained, make_folder, reading, sync_folder, write_all, writing
from tilewright.checkpoint.storage.mapped import MappedFile, Stored
from tilewright.checkpoint.storage.streaming import stream
from tilewright.checkpoint.values import Values
from tilewright.common.dtypes import dtype_name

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
STORABLE = {dtype_name(dtype): dtype for dtype in (*DTYPES.values(), *PAIRED_DTYPES)}
_CODES = {dtype: code for code, dtype in DTYPES.items()}


class Layout(NamedTuple):
    """`offsets` is in the order of the file, and counts from the end of `header`."""

    header: bytes
    offsets: dict[str, int]


def read_safetensors(path: Path) -> tuple[dict[str, Values], dict[str, str]]:
    """The tensors and the metadata. Only the header is read, which the library parses and checks."""
    with reading(path) as stream:
        file = _Unchanged(path, os.fstat(stream.fileno()), 8 + int.from_bytes(stream.read(8), "little"))
        tensors: dict[str, Values] = {}
        try:
            # For torch, the library would also map the file in a way that reserves swap for all of it.
            with safe_open(path, framework="numpy") as opened:
                offset = 0
                for name in opened.offset_keys():
                    described = opened.get_slice(name)
                    tensors[name] = _tensor(name, described.get_dtype(), described.get_shape(), file, offset)
                    offset += tensors[name].nbytes
                return tensors, opened.metadata() or {}
        except (SafetensorError, ValueError) as error:
            raise CheckpointError(f"{path} is not a valid safetensors file, or is cut short: {error}") from error


def read_embedded(path: Path, start: int) -> tuple[dict[str, Values], dict[str, str]]:
    """Like `read_safetensors`, for data that begins at byte `start`, which the library could only read whole."""
    with reading(path) as stream:
        stream.seek(start)
        length = int.from_bytes(stream.read(8), "little")
        file = _Unchanged(path, os.fstat(stream.fileno()), start + 8 + length)
        try:
            header = json.loads(stream.read(length if length <= MAX_HEADER_BYTES else 0))
            metadata, tensors, end = dict(header.pop(METADATA_KEY, {})), dict[str, Values](), 0
            for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
                tensors[name] = _tensor(name, entry["dtype"], entry["shape"], file, end)
                if entry["data_offsets"] != [end, end + tensors[name].nbytes]:
                    raise ValueError(f"{name!r} is out of place")
                end += tensors[name].nbytes
            if file.data_start + end != file.size:
                raise ValueError(f"it has {file.size:,} bytes, but its header describes {file.data_start + end:,}")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{path} is truncated or damaged after byte {start:,}: {error}") from error
    return tensors, metadata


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


def _tensor(name: str, code: str, shape: list[int], file: MappedFile, offset: int) -> Stored:
    if code not in DTYPES:
        raise ValueError(f"{name!r} has the dtype {code!r}, which torch lacks")
    if not are_sizes(shape):
        raise ValueError(f"{name!r} has no valid shape")
    if code == "F4":
        if not shape or shape[-1] % 2:
            raise ValueError(f"{name!r} is F4 of shape {shape}, and torch packs those in pairs")
        shape = [*shape[:-1], shape[-1] // 2]
    return Stored(shape, DTYPES[code], file, offset)
