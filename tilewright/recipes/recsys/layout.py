"""Works out from a file's first lines how it is delimited, where its table starts and which columns to read."""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tilewright.recipes.errors import DataError

ROLES = ("user", "item", "rating")
# If several fit, the first wins: the later ones also occur inside fields.
_DELIMITERS = ("\t", "::", ";", "|", ",", " ")
# For each role, best first. Names are compared without case, punctuation, a `:type` or a last "id".
_NAMES = (
    "user u customer client member visitor reviewer account person username usr session",
    "item i movie product book isbn anime song track artist business article video game recipe asin sku ad film",
    "rating label click clicked isclick target score stars overall bookrating userrating like liked rate value y",
)
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?")
_COMMENT = re.compile(r"[#%]+(\s|$)")
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}

# The number of a row's first line, and its fields.
Row = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    """`columns` has the index of each role. The data starts on `first_line`, and its rows have `width` fields."""

    delimiter: str
    columns: tuple[int, ...]
    first_line: int
    width: int
    header: list[str] | None


def rating_of(field: str) -> float | None:
    field = field.replace("\N{MINUS SIGN}", "-")
    return float(field.replace(",", ".")) if _NUMBER.fullmatch(field) else _TRUTHS.get(field.lower())


def _is_comment(fields: list[str]) -> bool:
    """`#7` could be an id, and `# 7` could not."""
    return fields[0].startswith(("#", "%")) and _COMMENT.match(fields[0]) is not None


def split_rows(lines: Iterable[str], delimiter: str, first_line: int = 1) -> Iterator[Row]:
    """Without the rows that are empty or comments. A quoted field may span lines."""
    if delimiter == "::":
        lines, delimiter = (line.replace("::", "\x1f") for line in lines), "\x1f"
    elif delimiter == " ":
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    number = first_line
    try:
        for raw in reader:
            fields = [each.strip() for each in raw]
            if any(fields) and not _is_comment(fields):
                yield number, fields
            number = first_line + reader.line_num
    except csv.Error as error:
        raise DataError(f"line {number}: {error}; is a quote left open?") from None


def find_layout(lines: Sequence[str], wanted: Sequence[str] | None) -> Layout:
    """`wanted` has a name or a number from 1 for each role, and overrides the usual names."""
    delimiter, rows = _best_split(lines)
    width = _usual_width(rows)
    if wanted and all(each.isdecimal() for each in wanted):
        columns = tuple(int(each) - 1 for each in wanted)
        if not all(0 <= each < width for each in columns):
            raise DataError(f"--columns must be numbers from 1 to {width}, not {','.join(wanted)}")
    else:
        for index, (_, fields) in enumerate(rows):
            found = [_column_named(fields, role, wanted) for role in range(len(ROLES))]
            if len(columns := tuple(each for each in found if each is not None)) == len(ROLES):
                return _under_header(delimiter, columns, rows, index)
        if wanted:
            raise DataError(f"no header has the columns {', '.join(map(repr, wanted))}")
        columns = (0, 1, 2)
    return _by_position(delimiter, columns, rows, width, is_chosen=bool(wanted))


def _best_split(lines: Sequence[str]) -> tuple[str, list[Row]]:
    """The delimiter that gives the most rows with a number and two other fields."""
    splits = {}
    for delimiter in _DELIMITERS:
        try:
            splits[delimiter] = list(split_rows(lines, delimiter))
        except DataError:
            splits[delimiter] = []
    scores = {
        delimiter: sum(len(fields) >= 3 and (1 + any(rating_of(f) is not None for f in fields)) for _, fields in rows)
        for delimiter, rows in splits.items()
    }
    # A title or a damaged line must not tip the choice.
    delimiter = next(each for each in _DELIMITERS if scores[each] >= 0.7 * max(scores.values()))
    if scores[delimiter]:
        return delimiter, splits[delimiter]
    for number, line in enumerate(lines, 1):
        if line.strip():
            raise DataError(
                f"line {number}: expected a user, an item and a rating, separated by a comma, a semicolon, a tab, "
                f"a space, | or ::, and found {line.strip()[:60]!r}"
            )
    raise DataError("it is empty")


def _usual_width(rows: Sequence[Row]) -> int:
    return Counter(len(fields) for _, fields in reversed(rows) if len(fields) >= 3).most_common(1)[0][0]


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.partition(":")[0].casefold())


def _column_named(fields: list[str], role: int, wanted: Sequence[str] | None) -> int | None:
    if wanted:
        names, choices = [_plain(each) for each in fields], [_plain(wanted[role])]
    else:
        names = [_plain(each).removesuffix("id") for each in fields]
        choices = _NAMES[role].split()
    matches = next(([i for i, name in enumerate(names) if name == each] for each in choices if each in names), [])
    # Of `user` and `user_id`, the id.
    return max(matches, key=lambda index: len(_plain(fields[index])), default=None)


def _under_header(delimiter: str, columns: tuple[int, ...], rows: Sequence[Row], index: int) -> Layout:
    number, header = rows[index]
    if index + 1 == len(rows):
        raise DataError(f"there are no ratings below the header on line {number}")
    for column in columns:
        if header.count(header[column]) > 1:
            raise DataError(f"line {number}: two columns are named {header[column]!r}; give --columns as numbers")
    below = [fields for _, fields in rows[index + 1 :]]
    if all(len(fields) == len(header) + 1 and fields[-1] for fields in below):
        raise DataError(
            f"line {number}: the header has {len(header)} names and the rows {len(header) + 1} fields; "
            "name every column, or give --columns as numbers"
        )
    return Layout(delimiter, columns, rows[index + 1][0], len(header), header)


def _by_position(delimiter: str, columns: tuple[int, ...], rows: Sequence[Row], width: int, is_chosen: bool) -> Layout:
    """What stands above the first rating is a title or a header, unless it looks like a damaged row."""
    header = None
    for number, fields in rows:
        filled = sum(each < len(fields) and bool(fields[each]) for each in columns)
        if not fields[0] and all(fields[1:]) and len(fields) == width > 3 and not is_chosen and header is None:
            raise DataError(f"line {number}: the first column has no name; choose the columns with --columns")
        starts_with_number = _NUMBER.fullmatch(fields[0]) is not None
        if delimiter == " " and len(fields) != width and not starts_with_number:
            continue
        is_data = filled == len(ROLES) and rating_of(fields[columns[-1]]) is not None
        is_damaged = (starts_with_number and len(fields) > 1) or (filled == 2 and len(fields) == width)
        if is_data or is_damaged:
            return Layout(delimiter, columns, number, width, header)
        if len(fields) >= width and filled == len(ROLES):
            if not is_chosen:
                _check_unknown_header(number, fields)
            header = fields
    raise DataError(
        f"line {rows[-1][0]}: column {columns[-1] + 1} holds no rating here or above; "
        "name the user, item and rating columns with --columns"
    )


def _check_unknown_header(number: int, fields: list[str]) -> None:
    """Columns may be taken by position only if no name speaks against it."""
    found = [_column_named(fields, role, None) for role in range(len(ROLES))]
    is_misplaced = any(column not in (None, role) for role, column in enumerate(found))
    if is_misplaced or re.search("time|date", fields[2].casefold()):
        lacking = " or ".join(name for name, column in zip(ROLES, found, strict=True) if column is None)
        raise DataError(
            f"line {number}: cannot tell which of {', '.join(map(repr, fields))} is the {lacking} column; "
            "name all three with --columns USER,ITEM,RATING"
        )
    if all(any(map(str.isdigit, each)) for each in fields[:2]) and not any(map(str.isdigit, fields[2])):
        raise DataError(f"line {number}: the rating {fields[2]!r} is not a number")
