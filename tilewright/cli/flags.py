"""Rewords the library's messages, which name Python's arguments, for people who give flags."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import typer

# An apostrophe within a word, or at its end, opens no quotation.
_QUOTED = r"""(?<!\w)(?:'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*")"""

# A last remedy for those who call `load`, which no command does.
_FOR_LOADS = r", or load with \w+=\w+"


@contextlib.contextmanager
def naming_flags(context: typer.Context, *paths: Path) -> Iterator[Callable[[str], str]]:
    """Rewords the block's CheckpointError, and gives the function that does so for messages that are not raised."""
    from tilewright.checkpoint.errors import CheckpointError

    reword = functools.partial(_reworded, context, paths)
    try:
        yield reword
    except CheckpointError as error:
        raise CheckpointError(reword(str(error)), list(map(reword, error.problems))) from error


def _reworded(context: typer.Context, paths: Sequence[Path], message: str) -> str:
    """`name=` becomes `--name`, and `name='a'` becomes `--name 'a'`. What is quoted, or names a file, stays."""
    arguments = [each.name for each in context.command.params if each.opts[0].startswith("--")]
    if "=" not in message:
        return message
    names = sorted({name for name in _file_names(paths) if re.search("[='\"]", name)}, key=len, reverse=True)
    users_text = "|".join([*map(re.escape, names), _QUOTED])
    value = rf"\[\.\.\.\]|\.\.\.|\[(?P<listed>{_QUOTED})\]|(?P<value>{_QUOTED})"
    argument = rf"(?<![^\s(`])(?P<name>{'|'.join(map(str, arguments))})=(?:{value})?"
    return re.sub(f"{users_text}|{argument}|(?P<for_loads>{_FOR_LOADS})", _flag, message)


def _file_names(paths: Sequence[Path]) -> Iterator[str]:
    """The paths that the command was given, and the files that it may have found through them."""
    for path in paths:
        yield from (str(path), *path.parts)
        for folder in (path, path.parent):
            with contextlib.suppress(OSError):
                yield from os.listdir(folder)


def _flag(match: re.Match[str]) -> str:
    if match["for_loads"]:
        return ""
    if not match["name"]:
        return match[0]
    flag, value = "--" + match["name"].replace("_", "-"), match["listed"] or match["value"]
    return f"{flag} {value}" if value else flag
