"""Reads images from a table that has a row for each: its pixels, and a label."""

from __future__ import annotations

import contextlib
import math
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilewright.recipes.errors import DataError
from tilewright.recipes.mnist.settings import LabelColumn
from tilewright.recipes.table import Row, Table, open_table

_LABEL_NAMES = ("label", "labels", "class", "target", "digit", "y")
_ROW_NUMBER_NAMES = ("", "unnamed: 0", "id", "index")
_LARGEST_VALUE = 2**31
# EMNIST has 62 classes, and pixels run to 255.
_MOST_USUAL_CLASSES = 100
# Nearly every image has the same background in its corners.
_LARGEST_SHARE_OF_A_CLASS = 0.9


class CsvImages(NamedTuple):
    """`labels` is None if the rows have pixels alone. `remarks` tell which columns were read and what was left out."""

    images: np.ndarray
    labels: np.ndarray | None
    label_column: LabelColumn | None
    remarks: list[str]


def read_csv_images(path: Path, chosen: LabelColumn | None, usual: LabelColumn | None = None) -> CsvImages:
    """The label is where the user has `chosen`, or where the file shows it, or else in the `usual` place."""
    with open_table(path) as table:
        header, values = _read_numbers(table)
        start = int(header is not None and header[0].casefold() in _ROW_NUMBER_NAMES)
        names, values = [each.casefold() for each in (header or [])[start : values.shape[1]]], values[:, start:]
        width = values.shape[1]
        side = math.isqrt(width)
        named = [index for index, name in enumerate(names) if name in _LABEL_NAMES]
        if width == side * side and not named:
            return CsvImages(_as_images(values, side), None, None, [])
        if width != side * side + 1:
            raise DataError(f"a row has {width} values, which are not a label and a square image, as 1 + 28 x 28 are")
        ends = {LabelColumn.FIRST: 0, LabelColumn.LAST: width - 1}
        if len(named) == 1 and not chosen:
            index = named[0]
        elif end := chosen or _end_with_labels(values, usual):
            index = ends[end]
        else:
            raise DataError("the label may be the first value of a row or the last; give --label-column first or last")
        pixels = [each for each in range(width) if each != index]
        if names:
            # Sorting by name puts pixel10 before pixel2.
            pixels.sort(key=lambda each: list(map(int, re.findall(r"\d+", names[each]))))
        images = _as_images(values[:, pixels], side)
    remark = f"label = column {start + index + 1}, pixels = the other {side} x {side}"
    remarks = [remark + " after the row numbers" * start, *table.remarks()]
    return CsvImages(images, values[:, index], next((end for end in ends if ends[end] == index), None), remarks)


def _read_numbers(table: Table) -> tuple[list[str] | None, np.ndarray]:
    """The header, if there is one, and the rows below it. Shorter rows above the table are titles."""
    full = [row for row in table.sample if sum(map(bool, row.fields)) > table.width // 2 and not row.is_comment]
    if not full:
        raise DataError("it holds no images")
    first = full[0].fields
    # Pandas numbers the columns that have no names.
    is_numbering = [each for each in first if each] == list(map(str, range(sum(map(bool, first)))))
    header = first if is_numbering or sum(map(_is_whole, first)) < len(first) / 2 else None
    width = max(index for index, each in enumerate(first) if each) + 1
    numbered = [row.line for row in table.sample if _is_whole(row.fields[0]) and not header]
    rows = [_numbers_of(row, width) for row in table.body(min([full[0].line, *numbered]), header)]
    if not rows:
        raise DataError("it holds no images")
    return header, np.stack(rows)


def _is_whole(field: str) -> bool:
    try:
        return float(field).is_integer() and abs(float(field)) < _LARGEST_VALUE
    except ValueError:
        return False


def _numbers_of(row: Row, width: int) -> np.ndarray:
    if len(row.fields) < width or any(row.fields[width:]):
        raise DataError(f"line {row.line}: expected {width} fields, and found {len(row.fields)}")
    with contextlib.suppress(ValueError):
        numbers = np.array(row.fields[:width], np.float64)
        if (np.abs(numbers) < _LARGEST_VALUE).all() and not (numbers % 1).any():
            return numbers.astype(np.int32)
    column, field = next((number, each) for number, each in enumerate(row.fields, 1) if not _is_whole(each))
    raise DataError(
        f"line {row.line}, column {column}: {field[:60]!r} is neither a label nor a pixel, "
        "which is a whole number from 0 to 255"
    )


def _end_with_labels(values: np.ndarray, usual: LabelColumn | None) -> LabelColumn | None:
    """The other end is a corner of the image, which is either bright at times or nearly always the same."""
    ends = {LabelColumn.FIRST: values[:, 0], LabelColumn.LAST: values[:, -1]}
    possible = [end for end, column in ends.items() if column.max() < _MOST_USUAL_CLASSES]
    largest_class = _LARGEST_SHARE_OF_A_CLASS * len(values)
    likely = [end for end in possible if np.unique(ends[end], return_counts=True)[1].max() <= largest_class]
    return likely[0] if len(likely) == 1 else usual if usual in possible else None


def _as_images(pixels: np.ndarray, side: int) -> np.ndarray:
    if (outliers := np.argwhere((pixels < 0) | (pixels > 255))).size:
        image, pixel = outliers[0]
        raise DataError(f"image {image + 1} has the pixel {pixels[image, pixel]}; pixels run from 0 to 255")
    return pixels.astype(np.uint8).reshape(-1, side, side)
