"""The rows of a text file of delimited fields."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from statistics import fmean, mode
from typing import NamedTuple

from tilewright.recipes.errors import DataError
from tilewright.recipes.text import read_lines

# If several fit, the first wins: the later ones also occur inside fields.
_DELIMITERS = ("\t", "::", ";", "|", ",", " ")
# It is read after the last line. As white space it makes no row, and only an open quote takes it into a field.
_END = "\x1c"
_SAMPLE_LINES = 200
_LINES_NAMED = 5
_VALUE = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,eE+-]*|true|false|yes|no", re.IGNORECASE)
_COMMENT = re.compile(r"[#%]+(\s|$)")


class Row(NamedTuple):
    line: int
    fields: list[str]

    @property
    def is_comment(self) -> bool:
        """`#7` could be an id, and `# 7` could not."""
        return _COMMENT.match(self.fields[0]) is not None


class Table:
    """`sample` has the first rows, most of which have `width` fields. Empty rows are not rows."""

    def __init__(self, path: Path) -> None:
        lines = read_lines(path)
        start = list(itertools.islice(lines, _SAMPLE_LINES))
        self.delimiter = _delimiter_of(start)
        rows = split_rows(itertools.chain(start, lines), self.delimiter)
        self.sample = list(itertools.islice(rows, _SAMPLE_LINES))
        self.width = mode([len(row.fields) for row in reversed(self.sample) if len(row.fields) >= 3] or [3])
        self._rows = itertools.chain(self.sample, rows)
        self._skipped = SkippedLines()

    def body(self, first_line: int, header: list[str] | None) -> Iterator[Row]:
        """The rows from `first_line` on, without comments and repeats of the header. It can be read once."""
        has_met_header = False
        for row in self._rows:
            if row.fields == header and not has_met_header:
                has_met_header = True
            elif row.line < first_line or row.is_comment or row.fields == header:
                self._skipped.add(row.line)
            else:
                yield row

    def remarks(self) -> list[str]:
        """What `body` left out."""
        return self._skipped.remarks()


class SkippedLines:
    """Counts the lines that are no rows, and keeps the numbers of the first few."""

    def __init__(self) -> None:
        self._count = 0
        self._first: list[int] = []

    def add(self, line: int) -> None:
        self._count += 1
        if self._count <= _LINES_NAMED:
            self._first.append(line)

    def remarks(self) -> list[str]:
        if not (count := self._count):
            return []
        lines = ", ".join(map(str, self._first))
        more = f" and {count - _LINES_NAMED:,} more" if count > _LINES_NAMED else ""
        return [f"skipped as a title, comment or repeated header: line{'s' * (count > 1)} {lines}{more}"]


@contextlib.contextmanager
def open_table(path: Path) -> Iterator[Table]:
    """An error in the block gets the file's name."""
    with naming_file(path):
        yield Table(path)


@contextlib.contextmanager
def naming_file(path: Path) -> Iterator[None]:
    try:
        yield
    except (DataError, UnicodeError) as error:
        raise DataError(f"{path}: {error}") from None


def _delimiter_of(lines: list[str]) -> str:
    """The one that gives rows of three or more fields with a value among them. `csv.Sniffer` fails below a title."""
    if not any(map(str.strip, lines)):
        raise DataError("it is empty")
    trials = {each: [_weight(row.fields) for row in split_rows(lines, each, is_trial=True)] for each in _DELIMITERS}
    scores = {each: fmean(weights or [0]) for each, weights in trials.items()}
    if not any(scores.values()):
        start = next(filter(None, map(str.strip, lines)))[:60]
        raise DataError(f"expected three or more fields, divided by , ; | :: tabs or spaces, and found {start!r}")
    # A title or a damaged line must not tip the choice.
    return next(each for each in _DELIMITERS if scores[each] >= 0.7 * max(scores.values()))


def _weight(fields: list[str]) -> int:
    """How much a row speaks for the delimiter that split it. Not much, if its first field is a whole row itself."""
    if len(fields) < 3:
        return 0
    is_nested = any(fields[0].count(each) >= 2 for each in _DELIMITERS if each != " ")
    return 1 if not any(map(_VALUE.fullmatch, fields)) else 3 if is_nested else 5


def split_rows(lines: Iterable[str], delimiter: str, *, first_line: int = 1, is_trial: bool = False) -> Iterator[Row]:
    """A trial ends quietly where a quote is left open."""
    if delimiter == "::":
        lines, delimiter = (line.replace("::", "\x1f") for line in lines), "\x1f"
    elif delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(itertools.chain(lines, [_END]), delimiter=delimiter, skipinitialspace=True)
    line = first_line
    try:
        for raw in reader:
            next_line = first_line + reader.line_num
            if next_line > line + 1 and not is_trial and _spans_rows(raw, delimiter):
                raise csv.Error("a quote is left open, and takes in the rows below")
            if any(fields := list(map(str.strip, raw))):
                yield Row(line, fields)
            line = next_line
    except csv.Error as error:
        if is_trial:
            return
        raise DataError(f'line {line}: {error}; close each quote, and write one inside a field as ""') from None


def _spans_rows(fields: list[str], delimiter: str) -> bool:
    """A quoted field may have line breaks, but then it is closed, and no two of its lines look like whole rows."""
    if fields[-1].endswith(_END) and "\n" in fields[-1].strip():
        return True
    lines = [line.split(delimiter) for line in delimiter.join(fields).split("\n")]
    rows = [each for each in lines if len(each) >= max(3, len(fields))]
    return sum(any(_VALUE.fullmatch(field.strip(' "')) for field in row) for row in rows) > 1
