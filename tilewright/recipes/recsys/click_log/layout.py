"""Which columns of a log are its label, dense or categorical, from the options and the first rows."""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass
from enum import Enum, auto

from tilewright.recipes.errors import DataError
from tilewright.recipes.recsys.click_log.preview import Preview
from tilewright.recipes.recsys.click_log.settings import COLUMN_OPTIONS, ClickLogSettings
from tilewright.recipes.recsys.settings import DecimalMark
from tilewright.recipes.recsys.values import require_plain_marks, value_of

# How databases and data frames spell a gap, in lower case.
MISSING = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"))
_DENSE_NAME = re.compile(r"(i|int|dense|num)(feature)?\d+")
_CATEGORICAL_NAME = re.compile(r"(c|cat|sparse)(feature)?\d+")
# Such as `$4.50`, `(0.3)` or `12.5 kg`.
_DECORATED_NUMBER = re.compile(r"\W{0,2}\d+[.,]\d+(\W{0,2}| \w{1,3})")
_ID_NAME = re.compile(r"(^|[\W_])(?i:id)$|[a-z]I[dD]$")


class _Role(Enum):
    DENSE = auto()
    CATEGORICAL = auto()
    IGNORED = auto()
    UNCLEAR = auto()


@dataclass(frozen=True)
class Layout:
    """Columns are counted from 0. `negative` is the label of a row without a click: 0 or -1.

    `decimal` is the mark that was asked for. Without one, a comma is a decimal mark if `shows_decimal_commas`.
    """

    preview: Preview
    label: int
    dense: list[int]
    categorical: list[int]
    negative: int
    decimal: DecimalMark | None
    shows_decimal_commas: bool

    def __str__(self) -> str:
        preview = self.preview
        ignored = sorted(set(range(preview.width)) - {self.label, *self.dense, *self.categorical})
        groups = {"dense": self.dense, "categorical": self.categorical, "left out": ignored}
        parts = [f"{len(each)} {role} = {preview.titles(each)}" for role, each in groups.items() if each]
        return "; ".join([f"label = {preview.title(self.label)}", *parts])


def find_layout(preview: Preview, settings: ClickLogSettings) -> Layout:
    if not preview.rows:
        raise DataError("it holds no rows with a label of 0 or 1")
    named = _named_columns(preview, settings)
    taken = set(itertools.chain(*named.values()))
    label = _label_of(preview, named.get("label"), taken)
    roles = {each: _role_of(preview, each, settings) for each in range(preview.width) if each not in {label, *taken}}
    if unclear := [column for column, role in roles.items() if role == _Role.UNCLEAR]:
        raise DataError(
            f"{preview.titles(unclear)} may hold amounts or ids: the first rows have only whole numbers, numbers "
            "with units or nothing there; list all columns of amounts with --dense, or all of ids with --categorical"
        )
    dense, categorical = (
        sorted(named.get(option, []) + [column for column in roles if roles[column] == role])
        for option, role in (("dense", _Role.DENSE), ("categorical", _Role.CATEGORICAL))
    )
    if not categorical:
        raise DataError("no column is categorical, and the model needs one; list the columns of ids with --categorical")
    numbers = {row.fields[column]: row.line for row in reversed(preview.rows) for column in dense if row.fields[column]}
    if settings.decimal is None:
        require_plain_marks(numbers, preview.delimiter, "value")
    negative = -1 if -1 in map(value_of, preview.values(label)) else 0
    has_commas = any("," in each for each in numbers)
    return Layout(preview, label, dense, categorical, negative, settings.decimal, has_commas)


def _named_columns(preview: Preview, settings: ClickLogSettings) -> dict[str, list[int]]:
    """The columns of each option that was given."""
    named: dict[str, list[int]] = {}
    for option in sorted(COLUMN_OPTIONS):
        if (listed := getattr(settings, option)) is None:
            continue
        items = filter(None, map(str.strip, listed.split(",")))
        columns = {column for item in items for column in _columns_meant(preview, item, option)}
        for other, taken in named.items():
            if shared := columns.intersection(taken):
                raise DataError(f"{preview.title(min(shared))} is in both --{other} and --{option}")
        named[option] = sorted(columns)
    return named


def _columns_meant(preview: Preview, item: str, option: str) -> range:
    """`item` is a column, or two with a hyphen between them. A name may have hyphens of its own."""
    splits = [(item[: each.start()], item[each.end() :]) for each in re.finditer("-", item)]
    for ends in [(item, item), *splits]:
        first, last = (_column_called(preview, each.strip()) for each in ends)
        if first is not None and last is not None and first <= last:
            return range(first, last + 1)
    names = f"names from {preview.names[0]!r} to {preview.names[-1]!r}" if preview.names else "no header"
    raise DataError(f"--{option} has {item!r}, which is no column; the file has {preview.width} columns, and {names}")


def _column_called(preview: Preview, name: str) -> int | None:
    for spelling in (str, str.casefold):
        found = [column for column, each in enumerate(preview.names or []) if spelling(each) == spelling(name)]
        if len(found) > 1:
            raise DataError(f"{name!r} may be {preview.titles(found)}; give its number")
        if found:
            return found[0]
    return int(name) - 1 if name.isdecimal() and 1 <= int(name) <= preview.width else None


def _label_of(preview: Preview, wanted: list[int] | None, taken: set[int]) -> int:
    if wanted is not None:
        if len(wanted) != 1:
            raise DataError(f"--label must be one column, not {len(wanted)}")
        return wanted[0]
    found = [column for column in preview.named_as_labels() if column not in taken]
    if not found and not (preview.is_criteo or preview.is_avazu):
        found = [column for column in range(preview.width) if column not in taken and preview.holds_labels(column)]
    if not found:
        raise DataError("no column looks like a label of 0 and 1; a test file has none, or else name it with --label")
    if len(found) > 1:
        raise DataError(f"the label may be {' or '.join(map(preview.title, found))}; choose one with --label")
    return found[0]


def _role_of(preview: Preview, column: int, settings: ClickLogSettings) -> _Role:
    """Of a column that no option names. `--dense` and `--categorical` each list all columns of their kind."""
    if preview.numbers_the_rows(column) or (settings.dense is not None and settings.categorical is not None):
        return _Role.IGNORED
    if settings.dense is not None:
        return _Role.CATEGORICAL
    role = _apparent_role(preview, column, settings.decimal)
    if settings.categorical is not None:
        return _Role.IGNORED if role == _Role.CATEGORICAL else _Role.DENSE
    return role


def _apparent_role(preview: Preview, column: int, decimal: DecimalMark | None) -> _Role:
    name, plain = (preview.names[column], preview.plain_names[column]) if preview.names else ("", "")
    if _DENSE_NAME.fullmatch(plain):
        return _Role.DENSE
    if preview.is_avazu or _ID_NAME.search(name):
        return _Role.CATEGORICAL
    fields = {each for each in preview.values(column) if each.lower() not in MISSING}
    numbers = [number for each in fields if (number := _number_in(each, decimal)) is not None]
    # A few words among many numbers are faults, and are reported once the column is known to be dense.
    if len(numbers) < 0.8 * len(fields):
        decorated = sum(bool(_DECORATED_NUMBER.fullmatch(each)) for each in fields)
        return _Role.UNCLEAR if decorated > len(fields) / 2 else _Role.CATEGORICAL
    if not all(each.is_integer() for each in numbers):
        return _Role.DENSE
    if _CATEGORICAL_NAME.fullmatch(plain):
        return _Role.CATEGORICAL
    # A flag means the same as an amount and as an id.
    return _Role.DENSE if set(numbers) == {0, 1} else _Role.UNCLEAR


def _number_in(field: str, decimal: DecimalMark | None) -> float | None:
    """`1,234.5` counts too: if its marks are not settled, reading it says so."""
    readings = (value_of(field, mark) for mark in (decimal, *DecimalMark))
    return next((each for each in readings if each is not None), None)
