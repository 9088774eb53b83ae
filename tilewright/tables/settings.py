"""Checks of the options of a table."""

from __future__ import annotations

import math
from numbers import Integral, Real
from typing import Any

INT64_MIN, INT64_MAX = -(2**63), 2**63 - 1


def checked_integer(name: str, value: Any, least: int, most: int = INT64_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= int(value) <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")
    return int(value)


def checked_size(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)
