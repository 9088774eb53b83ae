"""The safetensors file of an export. Its metadata marks it as ours, and lists the files that were put beside it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from tilewright.checkpoint.contents import Entry
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.safetensors_file import read_safetensors, write_safetensors
from tilewright.checkpoint.tables.entries import Table
from tilewright.checkpoint.values import Values

SUFFIX = ".safetensors"
# `from_pretrained` asks for the format. The writer's name tells a file that may be replaced.
_MARK = {"format": "pt", "writer": "tilewright"}
_COMPANIONS = "companions"
# A dot alone makes no file: folders have names such as "llama-3.1" and "run.best".
_OTHER_FILE_TYPES = frozenset(
    "pt pth pt2 ptl pte torch torchscript jit ts t7 bin ckpt chkpt distcp pkl pickle joblib npy npz h5 hdf5 keras pb "
    "tflite onnx ort engine trt gguf ggml msgpack ot mlmodel nemo pdparams weights params dat st sft safetensor "
    "tar tgz gz bz2 xz zst zip 7z json jsonl yaml yml toml txt csv parquet".split()
)

# The SHA-256 of each file, by its path in the folder.
Digests = dict[str, str]


def is_file_target(path: Path) -> bool:
    """Whether `path` asks for a safetensors file, and not for a folder. Any other kind of file is refused."""
    suffix = path.suffix.lower()
    if suffix[1:] in _OTHER_FILE_TYPES and not path.is_dir():
        raise CheckpointError(
            f"{path} names a {suffix} file, which Tilewright does not write. For one file of weights, end the name in "
            f"{SUFFIX}. For a folder, leave the suffix out, or make the folder first"
        )
    return suffix == SUFFIX


def write_weights(file: Path, weights: Mapping[str, Entry], sources: Sequence[Path]) -> None:
    """Writes a file that stands alone."""
    check_replaceable(file, sources)
    if companions_of(file):
        raise CheckpointError(
            f"{file} is part of an exported folder, whose other files might not fit new weights. "
            "Export to the folder, or choose a new path"
        )
    write_marked(file, weights)


def write_marked(file: Path, weights: Mapping[str, Entry], companions: Digests | None = None) -> None:
    weights = _as_tensors(weights)
    tensors = {key: entry for key, entry in weights.items() if isinstance(entry, Values)}
    if others := [key for key in weights if key not in tensors]:
        raise CheckpointError(f"{others[0]!r} is not a tensor, so a safetensors file cannot hold it")
    write_safetensors(file, tensors, _MARK if companions is None else _MARK | {_COMPANIONS: json.dumps(companions)})


def check_replaceable(file: Path, sources: Sequence[Path]) -> None:
    if file.exists() and (not is_export(file) or any(each.exists() and file.samefile(each) for each in sources)):
        raise CheckpointError(f"{file} exists, and is a source or was written by another program. Choose a new path")


def is_export(file: Path) -> bool:
    return _MARK.items() <= _metadata(file).items()


def companions_of(file: Path) -> Digests | None:
    """None if the file has no such list."""
    try:
        companions = json.loads(_metadata(file)[_COMPANIONS])
    except (KeyError, ValueError):
        return None
    return companions if isinstance(companions, dict) else None


def _metadata(file: Path) -> dict[str, str]:
    try:
        return read_safetensors(file)[1]
    except CheckpointError:
        return {}


def _as_tensors(weights: Mapping[str, Entry]) -> dict[str, Entry]:
    """Other programs get a hash table as the tensors of its `state_dict()`, without moments."""
    spread: dict[str, Entry] = {}
    for key, entry in weights.items():
        named: Mapping[str, Entry] = entry.tensors(key) if isinstance(entry, Table) else {key: entry}
        if taken := [name for name in named if name in spread]:
            raise CheckpointError(f"{taken[0]!r} is both a weight and a tensor of a hash table")
        spread |= named
    return spread
