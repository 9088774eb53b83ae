"""manifest.json: its envelope, its checksum, and what makes a folder ours."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.crc import crc32
from tilewright.checkpoint.storage.disk import reading
from tilewright.checkpoint.values import Values
from tilewright.common.dtypes import dtype_name

MANIFEST = "manifest.json"
FORMAT = "tilewright-checkpoint"
VERSION = 1
MAX_MANIFEST_BYTES = 256 << 20

FILE_KINDS = ("weights", "shards", "optimizer", "state", "tables", "optimizer-tables")
DATA_FILE = re.compile(rf"(?:{'|'.join(FILE_KINDS)})-[0-9]+-[0-9a-f]{{16}}\.safetensors")
JOURNAL = re.compile(r"\.tilewright-([0-9a-f]{16})\.journal")

_FOREIGN = re.compile(
    r"(model|pytorch_model|adapter_model|diffusion_pytorch_model)(-[0-9]+-of-[0-9]+)?\.(safetensors|bin)"
    r"|.*\.(safetensors|bin)\.index\.json|\.metadata"
)
_MARK = re.compile(rf'"format"\s*:\s*"{FORMAT}"'.encode())
_HEAD_BYTES = 1 << 16

Record = dict[str, Any]


class NewerVersionError(CheckpointError):
    """The manifest is of a later version of the format."""


def data_file_name(file_id: str, generation: str) -> str:
    return f"{file_id}-{generation}.safetensors"


def record_of(values: Values) -> Record:
    """How the record of every tensor begins."""
    return {"dtype": dtype_name(values.dtype), "shape": list(values.shape)}


def checksum(manifest: dict[str, Any]) -> int:
    """Of the content, so that layout, line endings and the order of keys do not matter."""
    content = {key: value for key, value in manifest.items() if key != "crc32"}
    return crc32(json.dumps(content, sort_keys=True, separators=(",", ":"), check_circular=False).encode())


def manifest_bytes(sections: dict[str, Any]) -> bytes:
    manifest = {"format": FORMAT, "version": VERSION, "crc32": None, **sections}
    manifest["crc32"] = checksum(manifest)
    lines = (f'"{key}": {json.dumps(value, separators=(",", ":"))}' for key, value in manifest.items())
    data = ("{\n" + ",\n".join(lines) + "\n}\n").encode()
    if len(data) > MAX_MANIFEST_BYTES:
        raise CheckpointError(
            f"The manifest would have {len(data):,} bytes, and the limit is {MAX_MANIFEST_BYTES:,}. "
            "Keep long lists of numbers in tensors"
        )
    return data


def read_manifest(folder: Path) -> dict[str, Any]:
    """The manifest, with its envelope and the names of its files checked."""
    path = folder / MANIFEST
    if not os.path.lexists(path):
        raise CheckpointError(f"There is no complete checkpoint at {folder}: it has no {MANIFEST}")
    with reading(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > MAX_MANIFEST_BYTES:
            raise CheckpointError(f"{path} has {size:,} bytes, and the limit for a manifest is {MAX_MANIFEST_BYTES:,}")
        data = file.read()
    try:
        manifest = json.loads(data)
        if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
            raise ValueError(f"its format is not {FORMAT!r}")
        version = manifest.get("version")
        if type(version) is not int or version < 1:
            raise ValueError("it has no valid version")
        if version > VERSION:
            raise NewerVersionError(
                f"{path} is of format version {version}, and this Tilewright knows up to {VERSION}. Upgrade Tilewright"
            )
        _check_file_names(manifest.get("files"))
        if manifest.get("crc32") != checksum(manifest):
            raise ValueError("its checksum does not match its content")
    except (ValueError, RecursionError) as error:
        reason = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise CheckpointError(f"{path} is damaged: {reason}") from error
    return manifest


def _check_file_names(files: Any) -> None:
    if not isinstance(files, dict) or not all(isinstance(record, dict) for record in files.values()):
        raise ValueError("it has no table of files")
    for name in (record.get("name") for record in files.values()):
        if not isinstance(name, str) or name in ("", ".", "..") or re.search(r"[/\\\0\ud800-\udfff]", name):
            raise ValueError(f"{name!r} is not a plain file name, and could lead outside the folder")


def files_in_use(folder: Path) -> set[str]:
    """The data files that the manifest names, even if it is damaged.

    Raises if a save must not replace it: it cannot be opened, is newer, or is somebody else's.
    """
    if not os.path.lexists(folder / MANIFEST):
        return set()
    try:
        return {record["name"] for record in read_manifest(folder)["files"].values()}
    except NewerVersionError:
        raise
    except CheckpointError:
        with reading(folder / MANIFEST) as file:
            data = file.read(MAX_MANIFEST_BYTES)
    names = set(DATA_FILE.findall(data.decode("latin-1")))
    if not names and not _MARK.search(data) and _is_document(data[:_HEAD_BYTES]):
        raise CheckpointError(
            f"{folder} holds a {MANIFEST} that Tilewright did not write, and a save would destroy it. Move it away, "
            "or choose another folder"
        )
    return names


def saved_files(names: list[str]) -> list[str]:
    """The data files that a finished save left. Those of a save that was cut short still have their journal."""
    unfinished = {match[1] for match in map(JOURNAL.fullmatch, names) if match}
    return [name for name in filter(DATA_FILE.fullmatch, names) if Path(name).stem.rpartition("-")[2] not in unfinished]


def foreign_files(names: list[str]) -> list[str]:
    """The names that mark a checkpoint in another format."""
    return sorted(filter(_FOREIGN.fullmatch, names))


def is_ours(path: Path) -> bool:
    """Whether `path` is a folder with our manifest or our data files, or with only the remains of a save."""
    try:
        names = os.listdir(path)
    except OSError:
        return False
    traces = any(DATA_FILE.fullmatch(name) or JOURNAL.fullmatch(name) for name in names)
    try:
        with reading(path / MANIFEST) as file:
            head = file.read(_HEAD_BYTES)
    except CheckpointError:
        head = b""
    if _MARK.search(head) or saved_files(names):
        return True
    if not traces:
        return False
    if any(name in names for name in DATA_FILE.findall(head.decode("latin-1"))):
        return True
    return not foreign_files(names) and not _is_document(head)


def _is_document(head: bytes) -> bool:
    """Whether this looks like somebody's JSON or notes, and not like a damaged manifest of ours."""
    try:
        return bool(json.loads(head))
    except (ValueError, RecursionError):
        text = head.decode("utf-8-sig", "replace").strip()
        is_readable = "\0" not in text and "\ufffd" not in text[:-1]
        return is_readable and not f'{{"format":"{FORMAT}"'.startswith("".join(text.split()))
