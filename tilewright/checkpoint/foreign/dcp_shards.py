"""The safetensors files of torch.distributed.checkpoint, whose metadata says where each rank's part belongs."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from tilewright.checkpoint.boxes import Box, Shape
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.safetensors_file import are_sizes, read_safetensors
from tilewright.checkpoint.values import Patchwork, Values

# What HuggingFaceStorageWriter writes with `save_distributed`.
RANK_FILE = re.compile(r"shard-[0-9]+-model-([0-9]+)-of-([0-9]+)\.safetensors")

_SHARDING = "DCP_SHARDING_INFO"


def saved_offsets(tensors: Mapping[str, Values], metadata: Mapping[str, str], file: Path) -> dict[str, Shape]:
    """Where each tensor starts in the whole that it is a part of."""
    if _SHARDING not in metadata:
        return {key: Box.whole(values.shape).start for key, values in tensors.items()}
    try:
        sharding = json.loads(metadata[_SHARDING])
        starts = {key: sharding[key]["saved_offsets"] for key in tensors}
        if not all(are_sizes(start) and len(start) == len(tensors[key].shape) for key, start in starts.items()):
            raise ValueError("an offset does not suit its tensor")
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise CheckpointError(f"{file} has a malformed {_SHARDING}: {error}") from error
    return {key: tuple(start) for key, start in starts.items()}


def read_whole_tensors(file: Path) -> dict[str, Values]:
    """The tensors of a safetensors file, unless they are one rank's parts."""
    tensors, metadata = read_safetensors(file)
    if RANK_FILE.fullmatch(file.name) or any(map(any, saved_offsets(tensors, metadata, file).values())):
        raise CheckpointError(
            f"{file} holds one rank's part of a torch.distributed.checkpoint; give the folder with the files of all "
            "ranks, as saved with `save_distributed=True`"
        )
    return tensors


def join_ranks(folder: Path, files: Sequence[Path]) -> dict[str, Values]:
    """No file records the size of a whole tensor, so it ends where its last part does."""
    numbers = {(int(match[1]), int(match[2])) for file in files if (match := RANK_FILE.fullmatch(file.name))}
    if len({total for _, total in numbers}) > 1:
        raise CheckpointError(f"{folder} is ambiguous: it holds the shards of several saves")
    parts: dict[str, list[tuple[Shape, Values]]] = {}
    for file in files:
        tensors, metadata = read_safetensors(file)
        for key, start in saved_offsets(tensors, metadata, file).items():
            parts.setdefault(key, []).append((start, tensors[key]))
    return {key: _joined(folder, key, own) for key, own in parts.items()}


def _joined(folder: Path, key: str, parts: list[tuple[Shape, Values]]) -> Values:
    if len({(values.dtype, len(values.shape)) for _, values in parts}) == 1:
        stops = (Box(start, values.shape).stop for start, values in parts)
        shape = tuple(map(max, zip(*stops, strict=True)))
        if whole := Patchwork.of_shards(shape, parts[0][1].dtype, parts):
            return whole
    raise CheckpointError(f"{folder}: shards of {key!r} are missing, or they overlap")
