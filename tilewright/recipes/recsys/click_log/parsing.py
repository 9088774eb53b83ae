"""Turns lines of a log into tensors, thousands at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from tilewright.recipes.errors import DataError
from tilewright.recipes.recipe import TensorSamples
from tilewright.recipes.recsys.click_log.fields import FieldError, amounts_of, keys_of, labels_of
from tilewright.recipes.recsys.click_log.layout import Layout
from tilewright.recipes.recsys.click_log.lines import Line
from tilewright.recipes.table import split_rows

_FIRST_FIELD_BYTES, _MOST_FIELD_BYTES = 16, 4096


@dataclass(frozen=True)
class Clicks(TensorSamples):
    """`amounts` has a column for each dense one of the log, and `keys` for each categorical one."""

    amounts: torch.Tensor
    keys: torch.Tensor
    labels: torch.Tensor

    @classmethod
    def empty(cls, rows: int, layout: Layout) -> Clicks:
        amounts = torch.empty(rows, len(layout.dense), dtype=torch.float32)
        keys = torch.empty(rows, len(layout.categorical), dtype=torch.int64)
        return cls(amounts, keys, torch.empty(rows, dtype=torch.float32))


class Parser:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._field_bytes = dict.fromkeys([layout.label, *layout.dense, *layout.categorical], _FIRST_FIELD_BYTES)

    def parse(self, lines: Sequence[Line]) -> Clicks:
        layout, columns = self._layout, self._columns_of(lines)

        def converted(column: int, convert: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            try:
                return convert(columns[column])
            except FieldError as error:
                raise DataError(f"line {lines[error.row][0]}, {layout.preview.title(column)}: {error}") from None

        clicks = Clicks.empty(len(lines), layout)
        amounts, keys, labels = (each.numpy() for each in clicks.contents())
        labels[:] = converted(layout.label, partial(labels_of, layout=layout))
        for place, column in enumerate(layout.dense):
            amounts[:, place] = converted(column, partial(amounts_of, layout=layout))
        for place, column in enumerate(layout.categorical):
            keys[:, place] = converted(column, keys_of)
        return clicks

    def _columns_of(self, lines: Sequence[Line]) -> dict[int, np.ndarray]:
        """NumPy cuts a field to its column's width. So a column that one fills is widened, and stays so."""
        while True:
            records = self._split(lines)
            columns = {each: np.ascontiguousarray(records[str(each)]) for each in self._field_bytes}
            last_bytes = {
                each: columns[each].view(np.uint8)[size - 1 :: size] for each, size in self._field_bytes.items()
            }
            if not (full := [column for column in columns if last_bytes[column].any()]):
                return columns
            for column in full:
                if self._field_bytes[column] >= _MOST_FIELD_BYTES:
                    number, _ = lines[np.flatnonzero(last_bytes[column])[0]]
                    raise DataError(
                        f"line {number}, {self._layout.preview.title(column)}: the field has {_MOST_FIELD_BYTES:,} "
                        "bytes or more; leave the column out with --ignore"
                    )
                self._field_bytes[column] *= 2

    def _split(self, lines: Sequence[Line]) -> np.ndarray:
        preview = self._layout.preview
        texts = [text.encode(errors="surrogateescape") for _, text in lines]
        if preview.delimiter == "::":
            texts = [each.replace(b"::", b"\x1f") for each in texts]
        delimiter = {"::": "\x1f", " ": None}.get(preview.delimiter, preview.delimiter)
        dtype = [(str(column), f"S{self._field_bytes.get(column, 1)}") for column in range(preview.width)]
        try:
            # As Latin-1, each byte stays what it is.
            records = np.loadtxt(
                texts, dtype, comments=None, delimiter=delimiter, quotechar='"', encoding="latin-1", ndmin=1
            )
        except ValueError:
            raise self._fault_in(lines) from None
        if len(records) != len(lines):
            raise self._fault_in(lines)
        return records

    def _fault_in(self, lines: Sequence[Line]) -> DataError:
        """NumPy's own message counts rows, and not the file's lines."""
        preview = self._layout.preview
        for number, text in lines:
            for row in split_rows([text], preview.delimiter, first_line=number):
                if (found := len(row.fields)) != preview.width:
                    advice = "; quote a field that holds the delimiter" if found > preview.width else ""
                    return DataError(f"line {number}: expected {preview.width} fields, and found {found}{advice}")
        return DataError(f"lines {lines[0][0]} to {lines[-1][0]} cannot be split into {preview.width} fields each")
