"""Compares all the checksums of torch.save's archives, where a load compares only those of what it reads."""

from __future__ import annotations

import os
import zipfile
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from tilewright.checkpoint.errors import CheckpointError, problems_of, refusal
from tilewright.checkpoint.foreign.signatures import Kind, kind_of
from tilewright.checkpoint.foreign.torch_file import open_archive
from tilewright.checkpoint.storage.disk import reading
from tilewright.checkpoint.storage.mapped import map_whole

_END_SIGNATURE, _END_BYTES = b"PK\x05\x06", 22


def check_archive(memory: memoryview, label: str) -> None:
    archive = open_archive(memory, label)
    if problems := problems_of(partial(archive.check, name) for name in archive.records):
        raise refusal(f"{label} is damaged", problems)


def file_damage(files: Iterable[Path]) -> list[str]:
    def check(file: Path) -> None:
        if kind_of(file) is Kind.TORCH_ZIP:
            check_archive(map_whole(file), str(file))

    return problems_of(partial(check, file) for file in files)


def is_summed(file: Path) -> bool:
    """Whether the file ends in an archive that was saved with checksums, as one of torch.distributed.checkpoint may."""
    try:
        with reading(file) as stream, zipfile.ZipFile(stream) as archive:
            stream.seek(-_END_BYTES - len(archive.comment), os.SEEK_END)
            return stream.read(4) == _END_SIGNATURE and any(record.CRC for record in archive.infolist())
    except (CheckpointError, zipfile.BadZipFile):
        return False
