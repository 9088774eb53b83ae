"""The keys that rules draw on, indexed so that a rule costs about what it matches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count

from tilewright.checkpoint.rules.patterns import Pattern, words
from tilewright.checkpoint.rules.suggestions import hint

MOST_HINTS = 50  # each one reads every key


class KeyPool:
    """A set of keys in the order of their insertion."""

    def __init__(self, keys: Iterable[str] = ()) -> None:
        self._clock = count()
        self._order = dict(zip(dict.fromkeys(keys), self._clock, strict=False))
        self._by_word: defaultdict[str, set[str]] | None = None  # built for the first pattern that is not literal
        self._hints_left = MOST_HINTS

    def __contains__(self, key: object) -> bool:
        return key in self._order

    def __iter__(self) -> Iterator[str]:
        return iter(self._order)

    def __len__(self) -> int:
        return len(self._order)

    def add(self, key: str) -> None:
        if key not in self._order:
            self._order[key] = next(self._clock)
            if self._by_word is not None:
                for word in words(key):
                    self._by_word[word].add(key)

    def remove(self, key: str) -> None:
        del self._order[key]
        if self._by_word is not None:
            for word in words(key):
                self._by_word[word].discard(key)

    def candidates(self, pattern: Pattern) -> list[str]:
        """Every key that matches, and few others, in order."""
        if pattern.literal is not None:
            return [pattern.literal] if pattern.literal in self._order else []
        holders = [self._holders(word) for word in pattern.required_words]
        fewest = min(map(len, holders), default=len(self))
        for wildcard in pattern.wildcards:
            if isinstance(wildcard, range) and len(wildcard) < fewest:
                by_number = [self._holders(str(number)) for number in wildcard]
                if sum(map(len, by_number)) < fewest:
                    holders.append(set().union(*by_number))
        if not holders:
            return list(self._order)
        return sorted(set.intersection(*sorted(holders, key=len)), key=self._order.__getitem__)

    def hint(self, text: str) -> str:
        """The keys nearest to `text`, as the end of a message. Empty after the first `MOST_HINTS` calls."""
        if self._hints_left == 0:
            return ""
        self._hints_left -= 1
        return hint(text, self._order)

    def _holders(self, word: str) -> set[str]:
        if self._by_word is None:
            self._by_word = defaultdict(set)
            for key in self._order:
                for its_word in words(key):
                    self._by_word[its_word].add(key)
        return self._by_word.get(word, set())
