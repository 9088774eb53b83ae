"""Replaces several files of a folder together: either all of them, or none."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from tilewright.checkpoint.storage.disk import FolderLock, make_folder, remove_empty, sync_folder, write_all, writing


class Replacement:
    """New files are written in a hidden folder, and then renamed into place, while the old ones step aside.

    A journal of the renames lets any failure be undone: at once, or by the next replacement if the process was killed.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._work = folder / ".tilewright-export"
        self._new, self._old, self._journal = self._work / "new", self._work / "old", self._work / "journal.json"

    def __enter__(self) -> Replacement:
        with contextlib.ExitStack() as stack:
            lock = FolderLock(self._folder)
            stack.callback(lock.release)
            stack.callback(lambda: remove_empty(lock.new_folders))
            lock.take()
            self._settle()
            stack.callback(self._settle)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def staged(self, name: str) -> Path:
        """Where to write the file that is to arrive as `name`."""
        make_folder((self._new / name).parent)
        return self._new / name

    def commit(self, leaving: Sequence[str], arriving: Sequence[str]) -> None:
        """Files move in the order given. The replacement has happened once the last has arrived."""
        draft = self._journal.with_suffix(".tmp")
        with writing(draft) as descriptor:
            write_all(descriptor, json.dumps([leaving, arriving]).encode())
        _move(draft, self._journal)
        for name in leaving:
            _move(self._folder / name, self._old / name)
        for name in arriving:
            _move(self._new / name, self._folder / name)

    def _settle(self) -> None:
        """Undoes a commit that did not finish, and clears up. It may itself be cut short and run again."""
        if self._journal.exists():
            leaving, arriving = json.loads(self._journal.read_bytes())
            if (self._new / arriving[-1]).exists():
                for name in arriving:
                    if not (self._new / name).exists() and (self._folder / name).exists():
                        _move(self._folder / name, self._new / name)
                for name in reversed(leaving):
                    if (self._old / name).exists():
                        _move(self._old / name, self._folder / name)
            for name in (*leaving, *arriving):
                remove_empty([self._folder / parent for parent in Path(name).parents[:-1]])
            self._journal.unlink()
        shutil.rmtree(self._work, ignore_errors=True)


def _move(source: Path, target: Path) -> None:
    make_folder(target.parent)
    os.replace(source, target)
    sync_folder(target.parent)
