"""Replaces one generation of a checkpoint by the next, and clears away what is then unused.

A save first creates an empty pending manifest, then a journal that names every file it may write. Renaming the pending
manifest commits. Whoever clears up after a save removes its pending manifest first, so that it can no longer commit,
and then those files of its journal that the manifest does not name. That order is safe even where locks do not work.
"""

from __future__ import annotations

import contextlib
import os
import secrets
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.storage.disk import FolderLock, reading, remove_empty, sync_folder, write_all, writing
from tilewright.checkpoint.storage.manifest import (
    DATA_FILE,
    FILE_KINDS,
    JOURNAL,
    MANIFEST,
    data_file_name,
    files_in_use,
    foreign_files,
    is_ours,
    manifest_bytes,
)

_this_thread = threading.local()


class Transaction:
    """Run by one rank: `begin`, `prepare`, `commit`, and `close` whatever happened."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.generation = secrets.token_hex(8)
        self._lock = FolderLock(folder)
        self._journalled: set[str] = set()
        self._committed: set[str] | None = None
        self._prepared: set[str] = set()
        self._old: tuple[object, set[str]] = (None, set())

    def begin(self, ranks: int) -> str:
        """Returns the generation. Files that carry it may be written from now on."""
        if os.path.lexists(self.folder) and not self.folder.is_dir():
            raise CheckpointError(f"Cannot save to {self.folder}: a checkpoint is a folder, and this is a file")
        self._take_lock()
        names = os.listdir(self.folder)
        theirs = foreign_files(names) or [name for name in names if name == MANIFEST]
        if theirs and not is_ours(self.folder):
            raise CheckpointError(
                f"Cannot save to {self.folder}: it holds {theirs[0]}, which Tilewright did not write. "
                "Choose another folder"
            )
        self._files_in_use()
        for match in filter(None, map(JOURNAL.fullmatch, names)):
            with contextlib.suppress(OSError, CheckpointError):
                self._clear_abandoned(match[1])
        # The journal exists first, since it is what leads to the pending manifest.
        with writing(self._journal(self.generation)) as journal:
            self._pending(self.generation).touch(exist_ok=False)
            file_ids = (f"{kind}-{rank}" for kind in FILE_KINDS for rank in range(ranks))
            self._note(journal, {data_file_name(file_id, self.generation) for file_id in file_ids})
        sync_folder(self.folder)
        return self.generation

    def prepare(self, sections: dict[str, Any]) -> None:
        """Makes everything durable short of the rename."""
        data = manifest_bytes(sections)
        try:
            with writing(self._journal(self.generation), os.O_APPEND) as journal:
                self._note(journal, self._files_in_use())
            with writing(self._pending(self.generation), 0) as pending:
                write_all(pending, data)
        except FileNotFoundError as error:
            raise self._overtaken() from error
        for record in sections["files"].values():
            self._check_arrived(self.folder / record["name"], record["size"])
            self._prepared.add(record["name"])
        sync_folder(self.folder)

    def commit(self) -> None:
        try:
            os.replace(self._pending(self.generation), self.folder / MANIFEST)
        except FileNotFoundError as error:
            raise self._overtaken() from error
        sync_folder(self.folder)
        self._committed = self._prepared

    def close(self) -> None:
        """What cannot be removed now stays in the journal for the next save."""
        if not self._lock.is_held:
            return
        try:
            with contextlib.suppress(OSError, CheckpointError):
                if self._committed is None:
                    self._clear(self.generation, self._journalled)
                else:
                    self._remove(self.generation, self._journalled - self._committed)
            if self._committed is None:
                remove_empty(self._lock.new_folders)
        finally:
            self._lock.release()

    def _clear_abandoned(self, generation: str) -> None:
        with reading(self._journal(generation)) as journal:
            names = journal.read().decode("latin-1").split()
        self._clear(generation, set(names))

    def _clear(self, generation: str, names: set[str]) -> None:
        self._pending(generation).unlink(missing_ok=True)
        unused = names - self._files_in_use() if names else names
        if any(generation not in name for name in unused):
            # The save may have been killed right after its rename, which must be durable before old files go.
            sync_folder(self.folder)
        self._remove(generation, unused)

    def _remove(self, generation: str, names: Iterable[str]) -> None:
        for name in sorted(filter(DATA_FILE.fullmatch, names)):
            (self.folder / name).unlink(missing_ok=True)
        self._journal(generation).unlink(missing_ok=True)

    def _note(self, journal: int, names: set[str]) -> None:
        self._journalled |= names
        write_all(journal, "".join(f"{name}\n" for name in sorted(names)).encode())

    def _files_in_use(self) -> set[str]:
        """A large manifest is slow to parse, so it is read again only if it was replaced."""
        try:
            status = os.stat(self.folder / MANIFEST)
        except FileNotFoundError:
            return set()
        if self._old[0] != (identity := (status.st_ino, status.st_size, status.st_ctime_ns)):
            self._old = identity, files_in_use(self.folder)
        return self._old[1]

    def _check_arrived(self, path: Path, size: int) -> None:
        try:
            # Opening a file makes a network file system refresh what it knows of it.
            with reading(path) as file:
                if os.fstat(file.fileno()).st_size != size:
                    raise CheckpointError(f"{path} is not of the size that was written")
        except CheckpointError as error:
            raise CheckpointError(f"{error}. All ranks must save to one folder on a shared file system") from error

    def _take_lock(self) -> None:
        # This thread's last save may still have its lock, if a signal handler broke into it to make this one.
        process, last = getattr(_this_thread, "last", (None, self._lock))
        if process == os.getpid():
            last.release()
        _this_thread.last = os.getpid(), self._lock
        self._lock.take()

    def _overtaken(self) -> CheckpointError:
        return CheckpointError(f"Another save to {self.folder} began during this one and took its place")

    def _journal(self, generation: str) -> Path:
        return self.folder / f".tilewright-{generation}.journal"

    def _pending(self, generation: str) -> Path:
        return self.folder / f".tilewright-{generation}.pending"
