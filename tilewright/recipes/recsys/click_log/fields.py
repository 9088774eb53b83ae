"""Turns a column of a log, as an array of UTF-8 bytes, into labels, amounts or keys."""

from __future__ import annotations

import contextlib
import math
import unicodedata
from collections.abc import Callable
from functools import partial

import numpy as np

from tilewright.recipes.errors import DataError
from tilewright.recipes.recsys.click_log.layout import MISSING, Layout
from tilewright.recipes.recsys.settings import DecimalMark
from tilewright.recipes.recsys.values import checked_id, checked_value, value_of
from tilewright.tables.strings import digest_of

_KEY_BYTES = 8
# An id with none of these needs no trimming and no normalising.
_UNUSUAL_BYTES = bytes(byte in b" \t.," or byte >= 128 for byte in range(256))


class FieldError(DataError):
    """`row` is the first place in the column that has the fault."""

    def __init__(self, row: int, cause: str) -> None:
        super().__init__(cause)
        self.row = row


def labels_of(column: np.ndarray, layout: Layout) -> np.ndarray:
    is_click = column == b"1"
    others = ~is_click & (column != str(layout.negative).encode())
    is_click[others] = _one_by_one(column, others, partial(_is_click, negative=layout.negative))
    return is_click


def amounts_of(column: np.ndarray, layout: Layout) -> np.ndarray:
    """`sign(x) * log(1 + |x|)`, and 0 for a gap."""
    values = np.zeros(len(column))
    pending = column != b""
    if layout.decimal != DecimalMark.COMMA:
        # NumPy reads the numbers that programs write, and stops at any other spelling.
        with contextlib.suppress(ValueError):
            values[pending] = column[pending].astype(np.float64)
            pending = ~np.isfinite(values)
    values[pending] = _one_by_one(column, pending, partial(_amount, layout=layout))
    return np.copysign(np.log1p(np.abs(values)), values)


def keys_of(column: np.ndarray) -> np.ndarray:
    """`key_of` for each id. The column's width is a multiple of 8 bytes, and above 8."""
    words = column.view("<i8").reshape(len(column), -1)
    keys, others = words[:, 0].copy(), words[:, 1] != 0
    others |= np.frombuffer(keys.tobytes().translate(_UNUSUAL_BYTES), np.int64) != 0
    keys[others] = _one_by_one(column, others, key_of)
    return keys


def key_of(name: str) -> int:
    """An id that fits a key is its own: hashing Criteo's would take longer than all else. Others get `string_keys`'."""
    spelled = unicodedata.normalize("NFC", checked_id(name)).encode(errors="surrogateescape")
    return int.from_bytes(spelled if len(spelled) <= _KEY_BYTES else digest_of(spelled), "little", signed=True)


def _one_by_one(column: np.ndarray, chosen: np.ndarray, convert: Callable[[str], float]) -> list[float]:
    """Converts the `chosen` fields, each distinct one once."""
    fields = column[chosen].tolist()
    converted = dict.fromkeys(fields, 0.0)
    for field in converted:
        try:
            converted[field] = convert(field.decode(errors="surrogateescape").strip())
        except DataError as error:
            raise FieldError(int(np.flatnonzero(chosen)[fields.index(field)]), str(error)) from None
    return list(map(converted.__getitem__, fields))


def _is_click(field: str, negative: int) -> bool:
    if (value := value_of(field)) not in (negative, 1):
        raise DataError(f"the label {field[:60]!r} is neither {negative} nor 1" if field else "the label is missing")
    return value == 1


def _amount(field: str, layout: Layout) -> float:
    if field.lower() in MISSING:
        return 0.0
    if layout.decimal is None and "," in field and not layout.shows_decimal_commas:
        raise DataError(f"the value {field[:60]!r} has a comma; name the decimal mark with --decimal point or comma")
    if not math.isfinite(value := checked_value(field, layout.decimal, "value")):
        raise DataError(f"the value {field[:60]!r} is too large")
    return value
