"""Lines tokens up with a key, without exponential backtracking."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from tilewright.checkpoint.rules.arithmetic import MAX_DIGITS
from tilewright.checkpoint.rules.tokens import Glob, Token, Variable

_NUMBER = re.compile(rf"(?<![0-9])[0-9]{{1,{MAX_DIGITS}}}(?![0-9])")
_EXPRESSIONS: dict[Token, str] = {Glob.CHARACTER: "[^.]", Glob.STAR: "[^.]*", Glob.SEGMENTS: r".*\.|"}

_Bound = tuple[tuple[str, int], ...]


def repeated_variables(tokens: Sequence[Token]) -> set[str]:
    counts = Counter(token.name for token in tokens if isinstance(token, Variable))
    return {name for name, count in counts.items() if count > 1}


class Scanner:
    """Where a key can be divided in several ways, earlier wildcards take as much as they can."""

    def __init__(self, tokens: Sequence[Token]) -> None:
        self._tokens = tokens
        self._repeated = repeated_variables(tokens)
        self._ranges = [
            (index, token)
            for index, token in enumerate(token for token in tokens if not isinstance(token, str))
            if isinstance(token, range)
        ]
        # A regular expression is several times faster, but safe only where it has nothing to choose.
        self._expression = None if self._repeated or _has_choices(tokens) else _compile(tokens)

    def scan(self, key: str) -> Sequence[str] | None:
        """The text under each token that is not literal, or None if the key does not match."""
        if self._expression is None:
            return _Search(self._tokens, self._repeated, key + ".").rest(0, 0, ())
        found = self._expression.fullmatch(key + ".")
        if found is None:
            return None
        texts = found.groups()
        return None if self._ranges and any(int(texts[at]) not in span for at, span in self._ranges) else texts


def _has_choices(tokens: Sequence[Token]) -> bool:
    outline = "".join("*" if t is Glob.STAR else "." if isinstance(t, str) and "." in t else "" for t in tokens)
    return "**" in outline or tokens.count(Glob.SEGMENTS) > 1


def _compile(tokens: Sequence[Token]) -> re.Pattern[str]:
    parts = (re.escape(t) if isinstance(t, str) else f"({_EXPRESSIONS.get(t, _NUMBER.pattern)})" for t in tokens)
    return re.compile("".join(parts), re.DOTALL)


class _Search:
    """Backtracking that lets a wildcard try each end once, for given values of the repeated variables."""

    def __init__(self, tokens: Sequence[Token], repeated: set[str], text: str) -> None:
        self._tokens = tokens
        self._repeated = repeated
        self._text = text
        self._lowest_tried: dict[tuple[int, int, _Bound], int] = {}

    def rest(self, index: int, start: int, bound: _Bound) -> list[str] | None:
        text = self._text
        if index == len(self._tokens):
            return [] if start == len(text) else None
        token = self._tokens[index]
        if isinstance(token, str):
            return self.rest(index + 1, start + len(token), bound) if text.startswith(token, start) else None
        for end, now_bound in self._ends(index, start, bound):
            texts = self.rest(index + 1, end, now_bound)
            if texts is not None:
                return [text[start:end], *texts]
        return None

    def _ends(self, index: int, start: int, bound: _Bound) -> Iterator[tuple[int, _Bound]]:
        token, text = self._tokens[index], self._text
        if token is Glob.STAR or token is Glob.SEGMENTS:
            last = text.find(".", start) if token is Glob.STAR else len(text)
            untried = self._lowest_tried.get((index, last, bound), last + 1)
            self._lowest_tried[index, last, bound] = min(start, untried)
            for end in range(untried - 1, start - 1, -1):
                if token is Glob.STAR or end == start or text[end - 1] == ".":
                    yield end, bound
        elif token is Glob.CHARACTER:
            if start < len(text) and text[start] != ".":
                yield start + 1, bound
        elif digits := _NUMBER.match(text, start):
            number = int(digits[0])
            if isinstance(token, Variable) and token.name in self._repeated:
                known = dict(bound)
                if known.setdefault(token.name, number) == number:
                    yield digits.end(), tuple(known.items())
            elif not isinstance(token, range) or number in token:
                yield digits.end(), bound
