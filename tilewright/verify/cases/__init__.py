"""Each module here has a list `CASES`, and is found without being named anywhere."""

from __future__ import annotations

import fnmatch
import importlib
import pkgutil
from collections.abc import Sequence

from tilewright.runtime.errors import TilewrightError
from tilewright.verify.case import Case


def all_cases() -> list[Case]:
    modules = (importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__))
    return [case for module in modules for case in module.CASES]


def select_cases(patterns: Sequence[str]) -> list[Case]:
    """By name, first words or glob. No pattern selects all."""
    cases = all_cases()

    def matches(case: Case, pattern: str) -> bool:
        return case.name.startswith(pattern + "-") or fnmatch.fnmatchcase(case.name, pattern)

    for pattern in patterns:
        if not any(matches(case, pattern) for case in cases):
            families = ", ".join(dict.fromkeys(case.name.partition("-")[0] for case in cases))
            raise TilewrightError(f"no case matches {pattern!r}; their names start with {families}")
    return [case for case in cases if not patterns or any(matches(case, pattern) for pattern in patterns)]
