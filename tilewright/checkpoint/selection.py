"""Which keys a call covers, by its `only` and `skip` patterns."""

from __future__ import annotations

from collections.abc import Collection

from tilewright.checkpoint.rules.patterns import Patterns, PatternSet
from tilewright.checkpoint.rules.pool import MOST_HINTS
from tilewright.checkpoint.rules.suggestions import hint


class Selection:
    def __init__(self, only: Patterns, skip: Patterns) -> None:
        self.only, self.skip = PatternSet(only, "only"), PatternSet(skip, "skip")
        self._takes_all = only is None

    def __contains__(self, key: str) -> bool:
        return (self._takes_all or self.only.matches(key)) and not self.skip.matches(key)


def idle_patterns(patterns: PatternSet, keys: Collection[str]) -> list[str]:
    """A problem for each pattern that matches nothing, which is most likely a mistake."""
    return [
        f"{text!r} in `{patterns.what}` matches no key{hint(text, keys) if number < MOST_HINTS else ''}"
        for number, text in enumerate(patterns.unmatched(keys))
    ]
