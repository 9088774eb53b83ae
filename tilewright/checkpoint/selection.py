"""`only` and `skip`."""

from __future__ import annotations

from collections.abc import Collection, Iterable

from tilewright.checkpoint.rules.patterns import PatternSet
from tilewright.checkpoint.rules.pool import MOST_HINTS
from tilewright.checkpoint.rules.suggestions import hint

Patterns = Iterable[str] | str | None


class Selection:
    def __init__(self, only: Patterns = None, skip: Patterns = None) -> None:
        self._only = None if only is None else PatternSet(only, "only")
        self._skip = None if skip is None else PatternSet(skip, "skip")

    def __contains__(self, key: str) -> bool:
        return (self._only is None or self._only.matches(key)) and (self._skip is None or not self._skip.matches(key))

    def skips(self, key: str) -> bool:
        return self._skip is not None and self._skip.matches(key)

    def idle_only(self, keys: Collection[str]) -> list[str]:
        return idle_patterns(self._only, "only", keys)

    def idle_skip(self, keys: Collection[str]) -> list[str]:
        return idle_patterns(self._skip, "skip", keys)


def idle_patterns(patterns: PatternSet | None, what: str, keys: Collection[str]) -> list[str]:
    """A problem for each pattern that matches nothing, which is most likely a slip."""
    unmatched = [] if patterns is None else patterns.unmatched(keys)
    return [
        f"{text!r} in `{what}` matches no key{hint(text, keys) if number < MOST_HINTS else ''}"
        for number, text in enumerate(unmatched)
    ]
