"""Reads a file of user, item and rating."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import unicodedata
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from tilewright.recipes.errors import DataError
from tilewright.recipes.recsys.layout import ROLES, Layout, Row, find_layout, rating_of, split_rows
from tilewright.recipes.recsys.text import read_lines

_SAMPLE_LINES = 200
_CACHED_FIELDS = 2**20


class Ratings(NamedTuple):
    users: torch.Tensor
    items: torch.Tensor
    values: torch.Tensor


def key_of(name: str) -> int:
    """An int64 that is the same in every process. An id is text, so `007` is not `7`."""
    # Pandas and spreadsheets write integers so, once a column has held a gap.
    if name.endswith(".0") and name[:-2].isdecimal():
        name = name[:-2]
    text = unicodedata.normalize("NFC", name).encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little", signed=True)


def read_ratings(path: Path, columns: Sequence[str] | None = None) -> Ratings:
    with contextlib.closing(read_lines(path)) as lines:
        sample = list(itertools.islice(lines, _SAMPLE_LINES))
        try:
            layout = find_layout(sample, columns)
            rest = itertools.chain(sample[layout.first_line - 1 :], lines)
            return _collect(split_rows(rest, layout.delimiter, layout.first_line), layout)
        except DataError as error:
            raise error if str(path) in str(error) else DataError(f"{path}: {error}") from None


def _collect(rows: Iterable[Row], layout: Layout) -> Ratings:
    users, items, values = array("q"), array("q"), array("d")
    key, rating = functools.lru_cache(_CACHED_FIELDS)(key_of), functools.lru_cache(_CACHED_FIELDS)(rating_of)
    user_at, item_at, rating_at = layout.columns
    least_width = max(layout.columns) + 1
    for number, fields in rows:
        fits = least_width <= len(fields) and not any(fields[layout.width :])
        value = rating(fields[rating_at]) if fits else None
        if value is not None and _is_id(user := fields[user_at]) and _is_id(item := fields[item_at]):
            users.append(key(user))
            items.append(key(item))
            values.append(value)
        elif fields != layout.header:
            raise DataError(f"line {number}: {_problem_with(fields, layout)}")
    if not values:
        raise DataError("it holds no ratings")
    keys = (torch.frombuffer(each, dtype=torch.int64) for each in (users, items))
    return Ratings(next(keys), next(keys), torch.frombuffer(values, dtype=torch.float64))


def _is_id(field: str) -> bool:
    return bool(field) and "\n" not in field


def _problem_with(fields: list[str], layout: Layout) -> str:
    if any("\n" in each for index, each in enumerate(fields) if index in layout.columns):
        return "a quote is left open"
    if len(fields) <= max(layout.columns):
        return f"expected {layout.width} fields, and found {len(fields)}: {layout.delimiter.join(fields)[:60]!r}"
    if any(fields[layout.width :]):
        return f"expected {layout.width} fields, and found {len(fields)}; quote a field that holds {layout.delimiter!r}"
    for role, column in zip(ROLES, layout.columns, strict=True):
        if not fields[column]:
            return f"the {role} is missing"
    return f"the rating {fields[layout.columns[-1]][:60]!r} is not a number"
