"""Numbers and ids as they are spelled."""

from __future__ import annotations

import re
from collections.abc import Mapping

from tilewright.recipes.errors import DataError
from tilewright.recipes.recsys.settings import DecimalMark

_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,2})?")
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}([,\s']\d{3})+(\.\d*)?")
_MAY_BE_THOUSANDS = re.compile(r"[+\N{MINUS SIGN}-]?[1-9]\d{0,2}[.,]\d{3}")
# Different long numbers all become `9.78006E+12`.
_ROUNDED_ID = re.compile(r"\d[.,]\d{1,5}E\+[1-9]\d")
_SWAP_MARKS = str.maketrans(".,", ",.")
_NAME_THE_MARK = "name the decimal mark with --decimal point or --decimal comma"


def value_of(field: str, decimal: DecimalMark | None = None) -> float | None:
    """Without `decimal`, a point and a comma are both decimal marks, and thousands are not set apart."""
    field = field.replace("\N{MINUS SIGN}", "-")
    if decimal != DecimalMark.POINT:
        field = field.translate(_SWAP_MARKS) if decimal else field.replace(",", ".")
    if decimal and _THOUSANDS.fullmatch(field):
        field = re.sub(r"[,\s']", "", field)
    return float(field) if _NUMBER.fullmatch(field) else _TRUTHS.get(field.lower())


def checked_value(field: str, decimal: DecimalMark | None, noun: str = "rating") -> float:
    if (value := value_of(field, decimal)) is not None:
        return value
    if any(value_of(field, each) is not None for each in DecimalMark):
        kind = f"number with a decimal {decimal}" if decimal else "plain number"
        raise DataError(f"the {noun} {field!r} is not a {kind}; {_NAME_THE_MARK}")
    raise DataError(f"the {noun} {field[:60]!r} is not a number" if field else f"the {noun} is missing")


def require_plain_marks(lines: Mapping[str, int], delimiter: str, noun: str = "rating") -> None:
    """`1,234` is ambiguous unless another rating, such as `4,5`, settles it. `lines` has each spelling's first line."""
    # Where commas are decimal marks, a CSV file has semicolons. Elsewhere, `%.3f` gives every rating a point.
    points_are_decimal = delimiter == "," or (delimiter != ";" and all("." in each for each in lines))
    for mark in "," if points_are_decimal else ",.":
        marked = [each for each in lines if mark in each]
        if marked and all(map(_MAY_BE_THOUSANDS.fullmatch, marked)):
            raise DataError(f"line {lines[marked[0]]}: the {noun} {marked[0]!r} may be in thousands; {_NAME_THE_MARK}")


def checked_id(name: str) -> str:
    """An id is text, so `007` is not `7`, and no text is an id too."""
    if "\n" in name:
        raise DataError("a quote is left open, or an id has a line break")
    if _ROUNDED_ID.fullmatch(name):
        raise DataError(f"a spreadsheet has rounded the id {name}; export the ids again, as text")
    # Pandas and spreadsheets write integers so, once a column has held a gap.
    return name[:-2] if name.endswith(".0") and name[:-2].removeprefix("-").isdecimal() else name
