"""Keeps checkpoints and exports for serving from replacing one another."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from tilewright.checkpoint.contents import Contents
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.opening import holds_checkpoint
from tilewright.checkpoint.storage.disk import reading
from tilewright.checkpoint.storage.manifest import MANIFEST, MAX_MANIFEST_BYTES, NewerVersionError, is_ours, saved_files
from tilewright.checkpoint.storage.reading import read_checkpoint

# In the checkpoint's `extra`. It holds what the rows do not show of each table.
EXPORT_MARK = "tables_for_serving"

_SHEET_OF_TRAINING = re.compile(rb'/(usage|waiting|bloom)/keys"')


def descriptions(contents: Contents) -> dict[str, Any]:
    """Of the tables of an export. A checkpoint has none."""
    extra = None if contents.extra is None else contents.extra.read(True)
    return extra.get(EXPORT_MARK, {}) if isinstance(extra, dict) else {}


def check_folder_for_checkpoint(path: Path) -> None:
    """Whatever else is wrong with the folder is for the save itself to find."""
    is_export = False
    with contextlib.suppress(CheckpointError), reading(path / MANIFEST) as file:
        # A large manifest is slow to parse.
        is_export = EXPORT_MARK.encode() in file.read(MAX_MANIFEST_BYTES) and bool(descriptions(read_checkpoint(path)))
    if is_export:
        raise CheckpointError(f"{path} holds an export for serving, which a save would replace. Choose another folder")


def check_folder_for_export(path: Path, tables: Collection[str], incremental: bool) -> None:
    if not holds_checkpoint(path):
        return
    try:
        present = descriptions(read_checkpoint(path)) if is_ours(path) else {}
    except NewerVersionError:
        raise
    except CheckpointError as error:
        if all(_is_file_of_export(path / name) for name in saved_files(os.listdir(path))):
            return
        raise CheckpointError(
            f"{path} may hold a checkpoint, which an export would replace. Delete the folder if it is of no more use, "
            f"or choose another. {error}"
        ) from error
    if not present:
        raise CheckpointError(f"{path} holds a checkpoint, which an export would replace. Choose another folder")
    if incremental and (lost := [key for key in present if key not in tables]):
        raise CheckpointError(f"{path} would lose its table {lost[0]!r}. Select it too, or leave out incremental")


def _is_file_of_export(path: Path) -> bool:
    """By its header alone: an export has nothing but the rows of tables."""
    if not path.name.startswith("tables-"):
        return False
    with reading(path) as file:
        header = file.read(min(int.from_bytes(file.read(8), "little"), MAX_MANIFEST_BYTES))
    return b'/rows/keys"' in header and not _SHEET_OF_TRAINING.search(header)
