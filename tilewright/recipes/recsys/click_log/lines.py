"""A log's rows as lines of text. Finding them costs far less than parsing them, so rows can be passed over."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path

from tilewright.recipes.recsys.click_log.preview import Preview
from tilewright.recipes.table import Row, SkippedLines, split_rows
from tilewright.recipes.text import read_lines

# Its number from 1, and its text.
Line = tuple[int, str]


def row_lines(path: Path, preview: Preview, skipped: SkippedLines) -> Iterator[Line]:
    """A line for each row, without empty rows, titles, comments and headers."""
    delimiter, first_line = preview.delimiter, preview.first_line
    filler, header = f'{delimiter} \t\n"', None
    lines = enumerate(read_lines(path), 1)
    for number, text in lines:
        if not text.lstrip(filler):
            continue
        if number < first_line:
            if preview.header and number == preview.header.line:
                header = text
            else:
                skipped.add(number)
        elif text == header or (text[0] in "#%" and Row(number, [text]).is_comment):
            skipped.add(number)
        elif '"' in text and (text.count('"') % 2 or ' "' in text):
            yield number, _requoted(number, itertools.chain([text], (each for _, each in lines)), delimiter)
        else:
            yield number, text


def _requoted(number: int, lines: Iterator[str], delimiter: str) -> str:
    """A row whose quotes may span lines or follow spaces, as one plainly quoted line. It takes only its own `lines`."""
    fields = next(split_rows(lines, delimiter, first_line=number)).fields
    return delimiter.join('"' + each.replace('"', '""').replace("\n", " ") + '"' for each in fields)
