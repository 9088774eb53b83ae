"""Turns a list, a text or a file of rules into numbered lines."""

from __future__ import annotations

import codecs
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.rules.tokens import QUOTED

MAX_TEXT_SIZE = 16 * 2**20  # bytes of a file, characters of a text or list
MAX_RULES = 100_000

_BREAK = re.compile(r"\r\n?|\n")
_BREAKS_ONLY_IN_QUOTES = re.compile(rf"""(?:[^"'#\r\n]++|{QUOTED})*+(?:#[^\r\n]*)?""")
_FILE_NAME = re.compile(r"[^\n#]*(?:[/\\][^\n#]*|\.(?:rules?|txt|map|cfg|conf))", re.IGNORECASE)
_TOO_LARGE = f"is over the limit of {MAX_TEXT_SIZE // 2**20} MiB"


def rule_lines(rules: Sequence[str] | str | os.PathLike[str]) -> list[tuple[int, str]]:
    """The lines that are neither blank nor comments, with their numbers from 1."""
    lines = []
    for number, line in enumerate(_all_lines(rules), 1):
        if line and (line := line.strip().lstrip("\ufeff").lstrip()) and line[0] != "#":
            lines.append((number, line))
            if len(lines) > MAX_RULES:
                raise CheckpointError(f"There are more rules than the limit of {MAX_RULES:,}")
    return lines


def _all_lines(rules: Sequence[str] | str | os.PathLike[str]) -> Iterable[str]:
    if isinstance(rules, os.PathLike):
        return _BREAK.split(read_text(Path(os.fsdecode(rules)), "rules file"))
    if isinstance(rules, str):
        if len(rules) > MAX_TEXT_SIZE:
            raise CheckpointError(f"The text of the rules {_TOO_LARGE}")
        if "->" not in rules and len(rules) < 1024 and (_FILE_NAME.fullmatch(rules) or os.path.isfile(rules)):
            raise CheckpointError(f"A str holds the rules themselves; to read a file, pass Path({rules!r})")
        return _BREAK.split(rules)
    if isinstance(rules, Sequence | Iterator) and not isinstance(rules, bytes | bytearray):
        return _listed(rules)
    raise CheckpointError(f"rules must be a list of lines, a text or a Path, not {type(rules).__name__}")


def _listed(entries: Iterable[object]) -> Iterator[str]:
    size = 0
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, str):
            raise CheckpointError(f"Entry {number} of the rules must be a str, not {type(entry).__name__}")
        size += len(entry) + 1
        if size > MAX_TEXT_SIZE:
            raise CheckpointError(f"The text of the rules {_TOO_LARGE}")
        line = entry.rstrip("\r\n")
        yield from [line] if _BREAKS_ONLY_IN_QUOTES.fullmatch(line) else _BREAK.split(line)


def read_text(path: Path, what: str) -> str:
    name = f"The {what} {str(path)!r}"
    try:
        with path.open("rb") as file:
            # A pipe states no size, so the read is bounded too.
            if os.fstat(file.fileno()).st_size > MAX_TEXT_SIZE:
                raise CheckpointError(f"{name} {_TOO_LARGE}")
            data = file.read(MAX_TEXT_SIZE + 1)
    except OSError as error:
        raise CheckpointError(f"{name} cannot be read: {error.strerror}") from error
    if len(data) > MAX_TEXT_SIZE:
        raise CheckpointError(f"{name} {_TOO_LARGE}")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    # Bytes of another encoding are kept as surrogates: harmless in a comment, and refused in a rule.
    text = data.decode("utf-16", "replace") if is_utf16 else data.decode("utf-8-sig", "surrogateescape")
    if "\0" in text:
        raise CheckpointError(f"{name} is not text in UTF-8, or in UTF-16 with a byte order mark")
    return text
