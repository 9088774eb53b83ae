"""Reads a file of user, item and rating."""

from __future__ import annotations

import functools
import math
import operator
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from tilewright.recipes.errors import DataError
from tilewright.recipes.recsys.columns import CHOOSE, MOST_USUAL_COLUMNS, Columns, find_columns
from tilewright.recipes.recsys.settings import DecimalMark
from tilewright.recipes.recsys.values import checked_id, checked_value, require_plain_marks, value_of
from tilewright.recipes.table import Table, open_table
from tilewright.tables.strings import digest_of

# A scale from 0 to 10 has this many steps.
_FEW_VALUES = 11
_EARLIEST_TIMESTAMP = 1e8
_TOO_WIDE = "; quote a field that holds the delimiter, or give --columns as numbers if the header lacks a name"


class Ratings(NamedTuple):
    """`remarks` tell which columns were read, and what was left out."""

    users: torch.Tensor
    items: torch.Tensor
    values: torch.Tensor
    remarks: Sequence[str] = ()


def key_of(name: str) -> int:
    """An int64 that is the same in every process."""
    return int.from_bytes(digest_of(checked_id(name)), "little", signed=True)


def read_ratings(path: Path, wanted: Sequence[str] | None = None, decimal: DecimalMark | None = None) -> Ratings:
    with open_table(path) as table:
        columns = find_columns(table, wanted)
        ratings = _collect(table, columns, decimal)
    remarks = [str(columns), *table.remarks()]
    if empty := int(_lacks_an_id(ratings).sum()):
        remarks.append(f"an empty user or item is one more id, in {empty:,} row{'s' * (empty > 1)}")
    return ratings._replace(remarks=remarks)


def _collect(table: Table, columns: Columns, decimal: DecimalMark | None) -> Ratings:
    users, items, values = array("q"), array("q"), array("d")
    key, value = functools.cache(key_of), functools.cache(functools.partial(checked_value, decimal=decimal))
    first_lines: dict[str, int] = {}
    pick = operator.itemgetter(*columns.indices)
    # Spaces leave no trace of an empty field, so there a short row may have shifted.
    least_width = columns.width if table.delimiter == " " else max(columns.indices) + 1
    for line, fields in table.body(columns.first_line, columns.header):
        try:
            if len(fields) < least_width or any(fields[columns.width :]):
                advice = _TOO_WIDE if len(fields) > columns.width else ""
                raise DataError(f"expected {columns.width} fields, and found {len(fields)}{advice}")
            user, item, rating = pick(fields)
            users.append(key(user))
            items.append(key(item))
            values.append(value(rating))
        except DataError as error:
            raise DataError(f"line {line}: {error}") from None
        first_lines.setdefault(rating, line)
    if not values:
        raise DataError("it holds no ratings")
    if decimal is None:
        require_plain_marks(first_lines, table.delimiter)
    ids = (torch.frombuffer(each, dtype=torch.int64) for each in (users, items))
    ratings = Ratings(next(ids), next(ids), torch.frombuffer(values, dtype=torch.float64))
    if first_lines[rating] == line and _ends_in_a_summary(ratings):
        raise DataError(f"line {line} sums up the rows above it; delete it, or move it up if it is a rating")
    if columns.assumed:
        _require_likely_roles(ratings, fields)
    return ratings


def _lacks_an_id(ratings: Ratings) -> torch.Tensor:
    return (ratings.users == key_of("")) | (ratings.items == key_of(""))


def _ends_in_a_summary(ratings: Ratings) -> bool:
    """A spreadsheet's total or mean would pass for a rating. In a short file, either sign alone may be chance."""
    values, lacking = ratings.values, _lacks_an_id(ratings)
    signs = math.isclose(values[-1], values[:-1].sum()), bool(lacking[-1] and not lacking[:-1].any())
    return any(signs) if len(values) > _FEW_VALUES else all(signs)


def _require_likely_roles(ratings: Ratings, example: list[str]) -> None:
    """The first three columns are doubted only if another one could hold ratings, or if the third holds times."""
    could_rate = [(value := value_of(each)) is not None and value < _EARLIEST_TIMESTAMP for each in example]
    users, items, values = (len(each.unique()) for each in (ratings.users, ratings.items, ratings.values))
    is_binary = torch.isin(ratings.users, torch.tensor([key_of(each) for each in ("0", "1", "-1")])).all()
    if is_binary and len(example) > MOST_USUAL_COLUMNS:
        raise DataError(f"column 1 looks like the label of a click log, such as Criteo's, and not like users; {CHOOSE}")
    if any(could_rate[3:]) and users == len(ratings.users) > 2 * _FEW_VALUES:
        raise DataError(f"no user in column 1 occurs twice, so it may hold row numbers; {CHOOSE}")
    has_rival = (could_rate[0] and users <= _FEW_VALUES) or (could_rate[1] and items <= _FEW_VALUES)
    is_like_ids = has_rival and values > _FEW_VALUES and not ratings.values.frac().any()
    if is_like_ids or ratings.values.min() >= _EARLIEST_TIMESTAMP:
        raise DataError(f"column 3 looks more like ids or times than like ratings; {CHOOSE}")
