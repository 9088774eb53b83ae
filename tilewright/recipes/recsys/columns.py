"""Which columns of a table hold the user, the item and the rating."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.recipes.errors import DataError
from tilewright.recipes.recsys.values import value_of
from tilewright.recipes.table import Row, Table

ROLES = ("user", "item", "rating")
CHOOSE = (
    "choose the columns with --columns USER,ITEM,RATING, by name or by number from 1, or a click log's with --label"
)
# User, item, rating and time.
MOST_USUAL_COLUMNS = 4
# For each role, the groups of names that stand for it, best first. Two names from one group are ambiguous.
_ITEMS = "i movie product book anime song track business article video game recipe ad film"
_RATINGS = "label click clicked isclick target score stars overall bookrating userrating like liked rate"
_NAMES = (
    ("user", "u customer client member visitor reviewer account person usr", "username", "session"),
    ("item", _ITEMS, "isbn asin sku artist"),
    ("rating", _RATINGS, "value y"),
)
_LARGEST_USUAL_RATING = 100


class Columns(NamedTuple):
    """`indices` has one for each role. They are `assumed` if neither the header nor the user named them."""

    indices: tuple[int, ...]
    header: list[str] | None
    first_line: int
    width: int
    assumed: bool = False

    def __str__(self) -> str:
        names = [f" {self.header[index]!r}" if self.header else "" for index in self.indices]
        return ", ".join(f"{r} = column {i + 1}{name}" for r, i, name in zip(ROLES, self.indices, names, strict=True))


def find_columns(table: Table, wanted: Sequence[str] | None) -> Columns:
    """`wanted` has a name or a number from 1 for each role, and overrides the usual names."""
    if wanted and all(each.isdecimal() for each in wanted):
        if not all(1 <= int(each) <= table.width for each in wanted):
            raise DataError(f"--columns must be numbers from 1 to {table.width}, not {','.join(wanted)}")
        return _by_position(table, tuple(int(each) - 1 for each in wanted), assumed=False)
    # A header may be written as a comment, but one that is not comes first.
    for row in sorted(table.sample, key=lambda row: row.is_comment):
        names = row.fields[1:] if row.is_comment and table.delimiter == " " else row.fields
        found = [_columns_named(names, role, wanted) for role in range(len(ROLES))]
        if all(found) and (len(names) == table.width or not row.is_comment):
            return _under_header(table, Row(row.line, names), found)
    if wanted:
        raise DataError(f"no header has all of {', '.join(map(repr, wanted))}; {CHOOSE}")
    return _by_position(table, (0, 1, 2), assumed=True)


def names_every_role(header: list[str]) -> bool:
    return all(_columns_named(header, role, None) for role in range(len(ROLES)))


def _columns_named(fields: list[str], role: int, wanted: Sequence[str] | None) -> list[int]:
    """Names are compared without case, punctuation or a `:type`. Of `user` and `user_id`, the id wins."""
    names = [plain_name(each) for each in fields]
    if wanted:
        return [index for index, name in enumerate(names) if name == plain_name(wanted[role])]
    stems = [name.removesuffix("id") if name + "id" not in names else None for name in names]
    for group in map(str.split, _NAMES[role]):
        if found := [index for index, stem in enumerate(stems) if stem in group]:
            return found
    return []


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.partition(":")[0].casefold())


def _under_header(table: Table, header: Row, found: list[list[int]]) -> Columns:
    line, names = header
    for role, indices in zip(ROLES, found, strict=True):
        if len(indices) > 1:
            rivals = " or ".join(f"column {index + 1} {names[index]!r}" for index in indices)
            raise DataError(f"line {line}: the {role} may be {rivals}; {CHOOSE}")
    columns = Columns(tuple(each[0] for each in found), names, line + 1, len(names))
    for row in table.sample:
        if row.line < line and len(row.fields) == len(names) and not row.is_comment and _is_rating(row, columns):
            raise DataError(f"line {row.line} holds a rating, but the header comes on line {line}; move it to the top")
    return columns


def _is_rating(row: Row, columns: Columns) -> bool:
    fields = [row.fields[index] for index in columns.indices if index < len(row.fields)]
    return len(fields) == len(ROLES) and any(fields[:2]) and value_of(fields[2]) is not None


def _by_position(table: Table, indices: tuple[int, ...], *, assumed: bool) -> Columns:
    """What stands above the first rating is a title or a header, unless it looks like a damaged row."""
    columns = Columns(indices, None, 1, table.width, assumed)
    for row in (row for row in table.sample if not row.is_comment):
        filled = [row.fields[index] for index in indices if index < len(row.fields) and row.fields[index]]
        starts_with_number = row.fields[0].isdecimal() and len(row.fields) > 1
        if table.delimiter == " " and len(row.fields) != table.width and not starts_with_number:
            continue
        if assumed and not row.fields[0] and len(row.fields) > 3 and not any(map(value_of, row.fields[1:])):
            raise DataError(f"line {row.line}: the first column has no name; {CHOOSE}")
        has_numbered_ids = [bool(re.search(r"\d", each)) for each in filled] == [True, True, False]
        is_damaged = (len(filled) == 2 and len(row.fields) == table.width) or (assumed and has_numbered_ids)
        if _is_rating(row, columns) or starts_with_number or is_damaged:
            if assumed:
                _require_usual_order(table, columns.header, row.line)
            return columns._replace(first_line=row.line)
        if len(row.fields) >= table.width and len(filled) == len(ROLES):
            columns = columns._replace(header=row.fields)
    raise DataError(f"column {indices[-1] + 1} holds no ratings; {CHOOSE}")


def _require_usual_order(table: Table, header: list[str] | None, first_line: int) -> None:
    """The first three columns are taken only if no name and no later column speaks against it."""
    if header:
        is_misplaced = any(_columns_named(header, role, None) not in ([], [role]) for role in range(len(ROLES)))
        if is_misplaced or re.search("time|date", header[2].casefold()):
            raise DataError(f"cannot tell which of {header} are the user, item and rating; {CHOOSE}")
    rows = [row.fields for row in table.sample if row.line >= first_line and not row.is_comment]
    for index in range(len(ROLES), table.width):
        values = [value_of(row[index]) for row in rows if index < len(row) and row[index] and row != header]
        if values and all(each is not None and abs(each) <= _LARGEST_USUAL_RATING for each in values):
            raise DataError(f"column 3 or column {index + 1} may be the rating; {CHOOSE}")
