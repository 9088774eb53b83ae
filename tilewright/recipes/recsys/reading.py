"""Reads a file of user, item and rating."""

from __future__ import annotations

import hashlib
import math
import re
import unicodedata
from array import array
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from tilewright.recipes.errors import DataError
from tilewright.recipes.recsys.columns import CHOOSE, ROLES, Columns, find_columns
from tilewright.recipes.recsys.settings import DecimalMark
from tilewright.recipes.recsys.values import require_plain_marks, value_of, why_no_value
from tilewright.recipes.table import Row, Table, open_table

# A scale from 0 to 10 has this many steps.
_FEW_VALUES = 11
_EARLIEST_TIMESTAMP = 1e8
# Different long numbers all become `9.78006E+12`.
_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}E\+[1-9]\d")


class Ratings(NamedTuple):
    """`remarks` tell which columns were read, and what was left out."""

    users: torch.Tensor
    items: torch.Tensor
    values: torch.Tensor
    remarks: Sequence[str] = ()


def key_of(name: str) -> int:
    """An int64 that is the same in every process. An id is text, so `007` is not `7`, and no text is an id too."""
    # Pandas and spreadsheets write integers so, once a column has held a gap.
    if name.endswith(".0") and name[:-2].isdecimal():
        name = name[:-2]
    text = unicodedata.normalize("NFC", name).encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


def read_ratings(path: Path, wanted: Sequence[str] | None = None, decimal: DecimalMark | None = None) -> Ratings:
    with open_table(path) as table:
        columns = find_columns(table, wanted)
        ratings = _collect(table, columns, decimal)
        if columns.assumed:
            _require_likely_roles(ratings, columns.width)
    remarks = [str(columns), *table.remarks()]
    if empty := int(((ratings.users == key_of("")) | (ratings.items == key_of(""))).sum()):
        remarks.append(f"an empty user or item is one more id, in {empty:,} row{'s' * (empty > 1)}")
    return ratings._replace(remarks=remarks)


def _collect(table: Table, columns: Columns, decimal: DecimalMark | None) -> Ratings:
    users, items, values = array("q"), array("q"), array("d")
    keys: dict[str, int] = {}
    spellings: dict[str, float] = {}
    first_lines: dict[str, int] = {}
    user_at, item_at, rating_at = columns.indices
    # Spaces leave no trace of an empty field, so there a short row may have shifted.
    least_width = columns.width if table.delimiter == " " else max(columns.indices) + 1
    for row in table.body(columns.first_line, columns.header):
        line, fields = row
        if len(fields) < least_width or any(fields[columns.width :]):
            advice = f"; quote a field that holds {table.delimiter!r}" if len(fields) > columns.width else ""
            raise DataError(f"line {line}: expected {columns.width} fields, and found {len(fields)}{advice}")
        user, item, rating = fields[user_at], fields[item_at], fields[rating_at]
        if user not in keys or item not in keys:
            keys.update({each: _checked_key(each, line) for each in (user, item) if each not in keys})
        if rating not in spellings:
            if (value := value_of(rating, decimal)) is None:
                raise DataError(f"line {line}: {why_no_value(rating, decimal)}")
            spellings[rating], first_lines[rating] = value, line
        users.append(keys[user])
        items.append(keys[item])
        values.append(spellings[rating])
    if not values:
        raise DataError("it holds no ratings")
    if decimal is None:
        require_plain_marks(first_lines, table.delimiter)
    _require_no_total(row, values)
    _require_one_encoding(keys, table.encoding)
    ids = (torch.frombuffer(each, dtype=torch.int64) for each in (users, items))
    return Ratings(next(ids), next(ids), torch.frombuffer(values, dtype=torch.float64))


def _checked_key(name: str, line: int) -> int:
    if "\n" in name:
        raise DataError(f"line {line}: a quote is left open, or an id has a line break")
    if _ROUNDED_ID.fullmatch(name):
        raise DataError(f"line {line}: a spreadsheet has rounded the id {name}; export the ids again, as text")
    return key_of(name)


def _require_no_total(last: Row, values: Sequence[float]) -> None:
    """A spreadsheet's row of totals would pass for a rating by a user of that name."""
    is_sum = len(values) > _FEW_VALUES and values[-1] > max(values[:-1]) and math.isclose(2 * values[-1], sum(values))
    is_named = "" in last.fields and last.fields[0].casefold() in ("total", "grand total", "sum", "average", "mean")
    if is_sum or is_named:
        raise DataError(f"line {last.line} sums up the rows above it; delete it")


def _require_one_encoding(ids: Collection[str], encoding: str) -> None:
    """In files that were joined, one id could otherwise count as two."""
    for name in ids if encoding.endswith("1252") else ():
        if not name.isascii() and name.encode(errors="replace").decode(encoding, "surrogateescape") in ids:
            raise DataError(f"the id {name!r} is written both in UTF-8 and in {encoding}; save it all as UTF-8")


def _require_likely_roles(ratings: Ratings, width: int) -> None:
    users, items, values = (len(each.unique()) for each in (ratings.users, ratings.items, ratings.values))
    if width > len(ROLES) and users == len(ratings.users) > 2 * _FEW_VALUES:
        raise DataError(f"no user in column 1 occurs twice, so it may hold row numbers; {CHOOSE}")
    is_like_ids = min(users, items) <= _FEW_VALUES < values and not ratings.values.frac().any()
    if is_like_ids or ratings.values.min() >= _EARLIEST_TIMESTAMP:
        raise DataError(f"column 3 looks more like ids or times than like ratings; {CHOOSE}")
