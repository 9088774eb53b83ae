"""Tells our own checkpoints from other people's files."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from tilewright.checkpoint import background
from tilewright.checkpoint.contents import Contents
from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.foreign import Hints, read_foreign
from tilewright.checkpoint.planning.pointwise import unmarked_weights
from tilewright.checkpoint.storage.manifest import MANIFEST, foreign_files, is_ours, saved_files
from tilewright.checkpoint.storage.reading import read_checkpoint
from tilewright.checkpoint.tables.state_dicts import with_tables


def own_folder(path: Path) -> Path | None:
    """The folder of a checkpoint of our own, which may also be named by its manifest."""
    folder = path.parent if path.name == MANIFEST and not path.is_dir() else path
    return folder if is_ours(folder) else None


def open_contents(path: Path, hints: Hints, verify: bool = True, find_tables: bool = True) -> Contents:
    background.wait(path)
    if (folder := own_folder(path)) is None:
        contents = read_foreign(path, hints, verify)
        contents = replace(contents, ambiguous=unmarked_weights(contents.weights))
    else:
        hints.refuse(path, "its manifest names everything", "weights_key", "optimizer_key", "param_names")
        contents = read_checkpoint(folder, verify)
    if not find_tables:
        return contents
    if (for_model := contents.for_model) is not None:
        contents = replace(contents, for_model=lambda model: with_tables(for_model(model)))
    return with_tables(contents)


def holds_checkpoint(path: Path) -> bool:
    background.wait(path)
    if (folder := own_folder(path)) is not None:
        return os.path.lexists(folder / MANIFEST) or bool(saved_files(os.listdir(folder)))
    return bool(foreign_files(os.listdir(path))) if os.path.isdir(path) else os.path.exists(path)


def open_pair(first: Path, second: Path, hints: Hints) -> list[Contents]:
    """Hints may be meant for one of the two, and the other may refuse them."""
    opened, refusals = [], []
    for path in (first, second):
        try:
            opened.append(open_contents(path, hints))
        except CheckpointError as error:
            refusals.append(error)
            try:
                opened.append(open_contents(path, Hints()))
            except CheckpointError:
                raise error from None
    if len(refusals) == 2:
        raise refusals[0]
    return opened
