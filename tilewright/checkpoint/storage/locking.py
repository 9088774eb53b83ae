"""Lets one save or export at a time write to a folder."""

from __future__ import annotations

import contextlib
import fcntl
import os
from pathlib import Path

from tilewright.checkpoint.storage.disk import make_folder


class FolderLock:
    """Taking it makes the folder. `new_folders` lists those that it made, innermost first."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None
        self.new_folders: list[Path] = []

    @property
    def is_held(self) -> bool:
        return self._descriptor is not None

    def take(self) -> None:
        """Waits for any other writer. One that fails may take the folder away with it."""
        while True:
            self.new_folders += make_folder(self._folder)
            with contextlib.suppress(FileNotFoundError):
                self._descriptor = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
                try:
                    fcntl.flock(self._descriptor, fcntl.LOCK_EX)
                except OSError:
                    # Some network file systems cannot lock a folder.
                    return
                if os.path.samestat(os.fstat(self._descriptor), os.stat(self._folder)):
                    return
            self.release()

    def release(self) -> None:
        if self._descriptor is not None:
            # Closing alone would leave the lock with any child that was forked meanwhile.
            with contextlib.suppress(OSError):
                fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            descriptor, self._descriptor = self._descriptor, None
            os.close(descriptor)
