"""What the first rows of a log show: where its table starts, what its columns are called, and what they hold."""

from __future__ import annotations

import itertools
import re
from collections.abc import Sequence

from tilewright.recipes.errors import DataError
from tilewright.recipes.recsys.columns import plain_name
from tilewright.recipes.recsys.values import value_of
from tilewright.recipes.table import Row, Table

_CRITEO_DENSE = [f"I{number}" for number in range(1, 14)]
_CRITEO_CATEGORICAL = [f"C{number}" for number in range(1, 27)]
_CRITEO_ID = re.compile("[0-9a-f]{8}", re.IGNORECASE)
_AVAZU_NAMES = {"hour", "bannerpos", "siteid", "appid", "deviceip"}
_LABEL_NAMES = {"label", "click", "clicked", "isclick", "isclicked", "clk", "target", "y"}
_ROW_NUMBER_NAMES = {"", "id", "index", "unnamed", "rowid"}


class Preview:
    """Columns are counted from 0. `names` come from the header, or from Criteo's layout, or are None."""

    def __init__(self, table: Table) -> None:
        self.delimiter, self.width = table.delimiter, table.width
        self.header, self.first_line = _start_of(table)
        self.rows = [
            row
            for row in table.sample
            if row.line >= self.first_line and len(row.fields) == self.width and not row.is_comment
            if self.header is None or row.fields != self.header.fields
        ]
        self.names = self._names()
        self.plain_names = [plain_name(each) for each in self.names or []]

    @property
    def is_criteo(self) -> bool:
        return {"i1", "i13", "c1", "c26"} <= set(self.plain_names)

    @property
    def is_avazu(self) -> bool:
        return _AVAZU_NAMES <= set(self.plain_names)

    def values(self, column: int) -> list[str]:
        return [row.fields[column] for row in self.rows]

    def holds_labels(self, column: int) -> bool:
        """A few faulty rows do not count against it: they are reported when the column is read."""
        numbers = [value_of(each) for each in self.values(column)]
        fitting = max(numbers.count(0), numbers.count(-1)) + numbers.count(1)
        return fitting >= 0.95 * len(numbers)

    def named_as_labels(self) -> list[int]:
        return [column for column, name in enumerate(self.plain_names) if name in _LABEL_NAMES]

    def numbers_the_rows(self, column: int) -> bool:
        """A column called `id` in which a value repeats is a feature."""
        filled = list(filter(None, self.values(column)))
        return bool(self.names) and self.plain_names[column] in _ROW_NUMBER_NAMES and len(set(filled)) == len(filled)

    def title(self, column: int) -> str:
        return f"column {column + 1}" + (f" {self.names[column]!r}" if self.names else "")

    def titles(self, columns: Sequence[int]) -> str:
        """Neighbours are joined, as in `columns 2-14 'I1'-'I13', 17 'price'`."""
        firsts = [each for each in columns if each - 1 not in columns]
        lasts = [each for each in columns if each + 1 not in columns]
        runs = []
        for ends in (sorted({first, last}) for first, last in zip(firsts, lasts, strict=True)):
            names = " " + "-".join(repr(self.names[each]) for each in ends) if self.names else ""
            runs.append("-".join(str(each + 1) for each in ends) + names)
        return f"column{'s' * (len(columns) > 1)} {', '.join(runs)}"

    def _names(self) -> list[str] | None:
        if self.header and not _counts_columns(self.header.fields):
            return self._header_names(self.header)
        features = _CRITEO_DENSE + _CRITEO_CATEGORICAL
        ids = [field for row in self.rows for field in row.fields[-len(_CRITEO_CATEGORICAL) :] if field]
        if sum(bool(_CRITEO_ID.fullmatch(each)) for each in ids) <= len(ids) / 2:
            return None
        has_index = self.header is not None and not self.header.fields[0]
        # Criteo's test file has no label.
        layouts = [[""] * has_index + label + features for label in (["label"], [])]
        if not any(self.values(self.width - 1)):
            layouts.append([*layouts[0], ""])
        return next((each for each in layouts if len(each) == self.width), None)

    def _header_names(self, header: Row) -> list[str]:
        """The header or the rows may end in a delimiter that the others lack."""
        names = (header.fields + [""] * self.width)[: self.width]
        unnamed = range(len(header.fields), self.width)
        if any(header.fields[self.width :]) or any(any(self.values(column)) for column in unnamed):
            raise DataError(
                f"line {header.line}: the header has {len(header.fields)} names, and the rows have {self.width} fields"
            )
        return names


def _start_of(table: Table) -> tuple[Row | None, int]:
    """The header, and the first line below it. A title fills few fields, and a row has a number: its label."""
    header = None
    for row, below in itertools.zip_longest(table.sample, table.sample[1:]):
        filled = list(filter(None, row.fields))
        has_number = any(value_of(each) is not None for each in filled)
        is_full = len(filled) > table.width / 2
        if row.is_comment:
            continue
        has_names = is_full and (not has_number or _names_a_label(row, below))
        if _counts_columns(row.fields) or (has_names and _outranks(row, header, table.width)):
            header = row
        elif has_number and not has_names and (is_full or header or value_of(row.fields[0]) in (0, 1)):
            return header, header.line + 1 if header else row.line
    return header, table.sample[-1].line + 1


def _names_a_label(row: Row, below: Row | None) -> bool:
    """Then it is a header, even if other names, such as `7` or `No`, read as numbers."""
    pairs = zip(row.fields, below.fields if below else [], strict=False)
    return any(plain_name(name) in _LABEL_NAMES and value_of(field) in (0, 1) for name, field in pairs)


def _outranks(row: Row, header: Row | None, width: int) -> bool:
    """A title may have delimiters in it, but seldom as many as the header."""
    return header is None or abs(len(row.fields) - width) < abs(len(header.fields) - width)


def _counts_columns(fields: list[str]) -> bool:
    """Pandas writes such a header for a table that had none."""
    names = fields if fields[0] else fields[1:]
    return len(names) > 3 and names == [str(each) for each in range(len(names))]
