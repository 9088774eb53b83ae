"""Finds the cases of every family, and those that a user's patterns choose."""

from __future__ import annotations

import dataclasses
import difflib
import fnmatch
import functools
import importlib
import pkgutil
from collections.abc import Sequence

from tilewright.cases import families
from tilewright.cases.case import Case, Size
from tilewright.common.errors import TilewrightError


@functools.cache
def all_cases() -> Sequence[Case]:
    return [
        dataclasses.replace(case, family=module.name)
        for module in pkgutil.iter_modules(families.__path__)
        for case in importlib.import_module(f"{families.__name__}.{module.name}").CASES
    ]


def checked_cases(patterns: Sequence[str] = ()) -> list[Case]:
    """Those for `check` and `audit` that any pattern matches. No pattern means all."""
    return select([case for case in all_cases() if case.size != Size.BENCHMARK], patterns)


def benchmarks(patterns: Sequence[str] = ()) -> list[Case]:
    """Those for `bench` and `tune` that any pattern matches. No pattern means all."""
    return select([case for case in all_cases() if case.size == Size.BENCHMARK], patterns)


def select(cases: Sequence[Case], patterns: Sequence[str]) -> list[Case]:
    for pattern in patterns:
        if not any(_matches(case, pattern.lower()) for case in cases):
            raise TilewrightError(f"no case matches {pattern!r}; {_hint(cases, pattern.lower())}")
    return [case for case in cases if not patterns or any(_matches(case, pattern.lower()) for pattern in patterns)]


def _matches(case: Case, pattern: str) -> bool:
    """A pattern is a family, or a glob for a whole name or for its first words."""
    return pattern == case.family or any(fnmatch.fnmatchcase(case.name.lower(), pattern + rest) for rest in ("", "-*"))


def _hint(cases: Sequence[Case], pattern: str) -> str:
    known = dict.fromkeys(case.family for case in cases)
    names = [name for case in cases for name in (case.name.partition("-")[0], case.name)]
    similar = difflib.get_close_matches(pattern, [*known, *names], n=1)
    return f"did you mean {similar[0]}?" if similar else f"the families are {', '.join(known)}"
