"""Results go to stdout, progress and errors to stderr. No text is ever read as rich markup."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress import Progress
from rich.text import Text

from tilewright.common.errors import CompileError
from tilewright.common.text import format_table, printable

_PACKAGE = Path(__file__).parents[1]


def console(*, stderr: bool = False, quiet: bool = False) -> Console:
    return Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False, default=str))


def print_error(*lines: str) -> None:
    print("tilewright:", "\n".join(map(printable, lines)), file=sys.stderr)


def print_exception(error: Exception, preface: str = "") -> None:
    first, *others = _lines_of(error)
    print_error(preface + first, *others)


def _lines_of(error: Exception) -> list[str]:
    """Only a compiler's output and a list of problems have several. Any other line break is part of a name."""
    message = str(error)
    if isinstance(error, CompileError):
        return message.expandtabs().split("\n")
    breaks, searched = [], 0
    for problem in getattr(error, "problems", ()):
        if (found := message.find(f"\n  {problem}", searched)) < 0:
            break
        breaks.append(found)
        searched = found + len(f"\n  {problem}")
    if breaks:
        # After the list may come the number of further problems, and a remedy.
        breaks += [place for place in range(searched, len(message)) if message[place] == "\n"]
    return [message[start + 1 : stop] for start, stop in itertools.pairwise([-1, *breaks, len(message)])]


@contextlib.contextmanager
def plain_notices() -> Iterator[None]:
    """Within the block, warnings and our log messages are printed as errors are."""

    def show(message: Warning | str, _: type[Warning], filename: str, *__: object) -> None:
        # Ours are one line, and those of other libraries may be several.
        text = f"warning: {message}"
        print_error(*([text] if Path(filename).is_relative_to(_PACKAGE) else text.split("\n")))

    logger, handler = logging.getLogger("tilewright"), _PrintingHandler(logging.WARNING)
    usual, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        warnings.showwarning = usual


class _PrintingHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_error(record.getMessage())


@contextlib.contextmanager
def passing_note(text: str) -> Iterator[None]:
    """Shows `text` on a terminal until the block ends. It starts no thread that could disturb a timing."""
    screen = console(stderr=True)
    note = Live(
        Text(printable(text), style="dim"), console=screen, auto_refresh=False, transient=True, redirect_stdout=False
    )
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
