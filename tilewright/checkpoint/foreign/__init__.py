"""Checkpoints that other libraries wrote, which are only ever read. This module picks the reader for a path."""

from __future__ import annotations

import os
from pathlib import Path

from tilewright.checkpoint.contents import Contents
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.foreign.dcp_folder import is_dcp_file, read_dcp_folder
from tilewright.checkpoint.foreign.dcp_shards import read_whole_tensors
from tilewright.checkpoint.foreign.hints import Hints
from tilewright.checkpoint.foreign.hub_files import choose_files, read_index
from tilewright.checkpoint.foreign.hub_folder import read_hub_folder
from tilewright.checkpoint.foreign.layout import contents_of
from tilewright.checkpoint.foreign.signatures import Kind, kind_of
from tilewright.checkpoint.foreign.torch_file import load_torch_file

__all__ = ["Hints", "read_foreign"]


def read_foreign(path: Path, hints: Hints, verify: bool = True) -> Contents:
    """A safetensors or torch.save file, a Hugging Face folder or index, or a torch.distributed.checkpoint folder."""
    try:
        return _read_folder(path, hints, verify) if path.is_dir() else _read_file(path, hints, verify)
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or path}: {error.strerror or error}") from error


def _read_folder(folder: Path, hints: Hints, verify: bool) -> Contents:
    names = sorted(os.listdir(folder))
    if any(map(is_dcp_file, names)):
        return read_dcp_folder(folder, names, hints, verify)
    return read_hub_folder(folder, choose_files(folder, names), hints, verify)


def _read_file(path: Path, hints: Hints, verify: bool) -> Contents:
    if is_dcp_file(path.name) and path.exists():
        raise CheckpointError(f"{path} is one part of a torch.distributed.checkpoint; give its folder, {path.parent}")
    kind = kind_of(path)
    if kind is Kind.JSON:
        return read_hub_folder(path.parent, read_index(path), hints, verify)
    if kind is Kind.SAFETENSORS:
        hints.refuse(path, "a safetensors file is not nested", "weights_key", "optimizer_key")
        return contents_of(read_whole_tensors(path), hints, path, "safetensors file", [path])
    return contents_of(load_torch_file(path, verify), hints, path, "torch.save file", [path])
