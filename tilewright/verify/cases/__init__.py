"""Each module here has a list `CASES`, and is found without being named anywhere."""

from __future__ import annotations

import importlib
import pkgutil
from collections.abc import Sequence

from tilewright.common.errors import TilewrightError
from tilewright.common.selection import select_by_name
from tilewright.verify.case import Case


def all_cases() -> list[Case]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return [case for module in modules for case in module.CASES]


def select_cases(patterns: Sequence[str]) -> list[Case]:
    return select_by_name(all_cases(), patterns, TilewrightError)
