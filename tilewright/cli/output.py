"""Results go to stdout, progress and errors to stderr. No text is ever read as rich markup."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress import Progress
from rich.text import Text

from tilewright.common.text import format_table


def console(*, stderr: bool = False, quiet: bool = False) -> Console:
    return Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False, default=str))


def print_error(message: str) -> None:
    print(f"tilewright: {message}", file=sys.stderr)


@contextlib.contextmanager
def passing_note(text: str) -> Iterator[None]:
    """Shows `text` on a terminal until the block ends. It starts no thread that could disturb a timing."""
    screen = console(stderr=True)
    note = Live(Text(text, style="dim"), console=screen, auto_refresh=False, transient=True, redirect_stdout=False)
    with note if screen.is_interactive else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def counting(activity: str, total: int) -> Iterator[Callable[[], None]]:
    """A progress bar on a terminal, and the function that advances it."""
    screen = console(stderr=True)
    with Progress(console=screen, transient=True, disable=not screen.is_interactive, redirect_stdout=False) as progress:
        task = progress.add_task(activity, total=total)
        yield lambda: progress.advance(task)


def print_table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    print(format_table(headings, rows))
