"""Puts an export into a folder that may hold an earlier one, and files of the user's."""

from __future__ import annotations

import hashlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from tilewright.checkpoint import interrupts
from tilewright.checkpoint.contents import Entry
from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.exporting.original import ADAPTER_CONFIG, CONFIG, WEIGHTS_NAMES
from tilewright.checkpoint.exporting.replacement import Replacement
from tilewright.checkpoint.exporting.weights_file import Digests, check_replaceable, companions_of, write_marked
from tilewright.checkpoint.storage.disk import explained, reading, writing
from tilewright.checkpoint.storage.manifest import is_ours

# A loader could take one of these in place of the export.
_RIVAL = re.compile(r".*\.index\.json|(pytorch_model|diffusion_pytorch_model|adapter_model).*\.bin|\.metadata")

# A file to copy, or the bytes of a new one.
Companion = Path | bytes


def write_folder(
    file: Path, weights: Mapping[str, Entry], companions: Mapping[str, Companion], sources: Sequence[Path]
) -> None:
    folder = file.parent
    wanted = {name: _digest(companion) for name, companion in companions.items()}

    def replace(replacement: Replacement) -> None:
        if is_ours(folder) or any(_RIVAL.fullmatch(name) for name in os.listdir(folder) if name not in wanted):
            raise CheckpointError(f"{folder} holds another checkpoint. Export to a new folder")
        earlier = [name for name in WEIGHTS_NAMES if (folder / name).exists()]
        for name in earlier:
            check_replaceable(folder / name, sources)
        present = _Present(folder, earlier, wanted)
        if problems := present.conflicts():
            raise refusal(f"Nothing was exported. Choose a new folder, or move these files out of {folder}", problems)
        outdated = [name for name in present.ours if present.digests[name] != wanted.get(name)]
        new = [name for name in wanted if name in outdated or name not in present.digests]
        for name in new:
            _write(replacement.staged(name), companions[name])
        write_marked(replacement.staged(file.name), weights, present.record())
        # Weights leave first and arrive last, so that they never lie beside the files of another export.
        only_weights = not outdated and not new and earlier == [file.name]
        replacement.commit(leaving=[] if only_weights else [*earlier, *outdated], arriving=[*new, file.name])

    # Ctrl-C on the way in or out would leave the folder locked, and the next export would wait for ever.
    with interrupts.held(), explained("write", folder), Replacement(folder) as replacement:
        interrupts.interruptibly(lambda: replace(replacement))


class _Present:
    """What lies in the folder. A file is `ours` if an earlier export lists it, and nobody has changed it since."""

    def __init__(self, folder: Path, earlier: Sequence[str], wanted: Digests) -> None:
        self._wanted = wanted
        records = [companions_of(folder / name) for name in earlier]
        # Weights that list no files leave open whether those beside them were copied from another original.
        self._is_unlisted = None in records
        self._listed = {name: digest for record in records for name, digest in (record or {}).items()}
        self.digests = {
            name: _digest(folder / name) if (folder / name).is_file() else ""
            for name in {*self._listed, *wanted, CONFIG, ADAPTER_CONFIG}
            if os.path.lexists(folder / name)
        }
        self.ours = [
            name
            for name, digest in sorted(self.digests.items())
            if digest == (wanted if self._is_unlisted else self._listed).get(name) and _lies_in(folder, name)
        ]

    def conflicts(self) -> list[str]:
        """A file of the user's stays in place of the original's, unless it could belong to another model."""
        problems = []
        for name, digest in sorted(self.digests.items()):
            wanted = self._wanted.get(name)
            if name in self.ours or digest == wanted:
                continue
            if name in (CONFIG, ADAPTER_CONFIG):
                problems.append(f"{name!r} may be yours, and is not the configuration that goes with these weights")
            elif not digest and wanted:
                problems.append(f"{name!r} is a file in the original, and something else here")
            elif self._is_unlisted and wanted:
                problems.append(f"{name!r} differs from the original's, and may belong to the earlier export")
            elif self._listed.get(name, wanted) != wanted:
                problems.append(f"{name!r} was changed after an export whose original had another such file")
        return problems

    def record(self) -> Digests:
        """A file of the user's that happens to equal ours is not listed, or a later export would remove it."""
        return {
            name: digest
            for name, digest in self._wanted.items()
            if name in self.ours or self.digests.get(name) != digest
        }


def _lies_in(folder: Path, name: str) -> bool:
    """No link, ".." or absolute name leads elsewhere."""
    return not os.path.isabs(name) and (folder / name).resolve() == folder.resolve() / name


def _digest(companion: Companion) -> str:
    if isinstance(companion, bytes):
        return hashlib.sha256(companion).hexdigest()
    with reading(companion) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _write(path: Path, companion: Companion) -> None:
    with writing(path) as descriptor, open(descriptor, "wb", closefd=False) as file:
        if isinstance(companion, bytes):
            file.write(companion)
        else:
            with companion.open("rb") as source:
                shutil.copyfileobj(source, file)
