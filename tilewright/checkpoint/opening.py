"""Tells our own checkpoints from other people's files."""

from __future__ import annotations

import os
from pathlib import Path

from tilewright.checkpoint import background
from tilewright.checkpoint.contents import Contents
from tilewright.checkpoint.foreign import Hints, read_foreign
from tilewright.checkpoint.storage.manifest import MANIFEST, foreign_files, is_ours
from tilewright.checkpoint.storage.reading import read_checkpoint


def own_folder(path: Path) -> Path | None:
    """The folder of a checkpoint of our own, which may also be named by its manifest."""
    folder = path.parent if path.name == MANIFEST and not path.is_dir() else path
    return folder if is_ours(folder) else None


def open_contents(path: Path, hints: Hints, verify: bool = True) -> Contents:
    background.wait(path)
    if (folder := own_folder(path)) is None:
        return read_foreign(path, hints)
    hints.refuse(path, "its manifest names everything", "weights_key", "optimizer_key", "param_names")
    return read_checkpoint(folder, verify)


def holds_checkpoint(path: Path) -> bool:
    background.wait(path)
    if (folder := own_folder(path)) is not None:
        return os.path.lexists(folder / MANIFEST)
    return bool(foreign_files(os.listdir(path))) if os.path.isdir(path) else os.path.exists(path)
