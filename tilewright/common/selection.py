"""How users choose among the named cases of a command."""

from __future__ import annotations

import difflib
import fnmatch
from collections.abc import Sequence
from typing import Protocol, TypeVar


class Named(Protocol):
    @property
    def name(self) -> str: ...


Case = TypeVar("Case", bound=Named)


def select_by_name(cases: Sequence[Case], patterns: Sequence[str], error: type[Exception]) -> list[Case]:
    """The cases that any pattern matches, in their own order. No pattern means all."""
    for pattern in patterns:
        if not any(_matches(case.name, pattern) for case in cases):
            raise error(f"no case matches {pattern!r}; {_hint([case.name for case in cases], pattern)}")
    return [case for case in cases if not patterns or any(_matches(case.name, pattern) for pattern in patterns)]


def _matches(name: str, pattern: str) -> bool:
    """A pattern is a glob for a whole name or for its first words, the family being the first of all."""
    return any(fnmatch.fnmatchcase(name.lower(), pattern.lower() + rest) for rest in ("", "-*"))


def _hint(names: Sequence[str], pattern: str) -> str:
    families = dict.fromkeys(name.partition("-")[0] for name in names)
    similar = difflib.get_close_matches(pattern.lower(), [*families, *names], n=1)
    return f"did you mean {similar[0]}?" if similar else f"their names start with {', '.join(families)}"
