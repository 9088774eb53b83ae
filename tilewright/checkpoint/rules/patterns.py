"""Patterns over whole keys.

A range or a variable takes a whole run of ASCII digits, and `007` is the number 7. On a target, `$L` repeats the
digits as they were found, and arithmetic writes its result without leading zeros.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.rules.arithmetic import Formula, is_number
from tilewright.checkpoint.rules.scanning import Scanner, repeated_variables
from tilewright.checkpoint.rules.tokens import Glob, Variable, Wildcard, spelling, tokenize

MAX_NAME_LENGTH = 4096
MAX_WILDCARDS = 32  # in one name, variables included
MAX_REPEATED_VARIABLES = 3  # each multiplies the worst time of a match by the count of numbers in the key

Patterns = Iterable[str] | str | None

_WORD = re.compile(r"[A-Za-z]+|[1-9][0-9]*|0(?![0-9])")


def words(key: str) -> list[str]:
    """The runs of letters, and of digits without their leading zeros. Keys and patterns are indexed by them."""
    return _WORD.findall(key)


def excerpt(text: str) -> str:
    """`text`, cut to a length that suits a message."""
    return text if len(text) <= 200 else text[:200] + "..."


class Captures(NamedTuple):
    """What each wildcard took (None for a `**` of no segments), and the digits of each variable."""

    values: tuple[str | None, ...]
    numbers: dict[str, str]


class Pattern:
    """One name of a rule, or one entry of `only`, `skip` or `reset_state`. `literal` is its key, if it is just that."""

    def __init__(self, text: str) -> None:
        if not text:
            raise CheckpointError("a name is empty")
        if len(text) > MAX_NAME_LENGTH:
            raise CheckpointError(f"a name may have at most {MAX_NAME_LENGTH:,} characters, not {len(text):,}")
        self.text = text
        self._tokens = tokenize(text)
        self._slots = tuple(token for token in self._tokens if not isinstance(token, str))
        if len(self._slots) > MAX_WILDCARDS:
            raise CheckpointError(f"a name may have at most {MAX_WILDCARDS} wildcards, not {len(self._slots)}")
        self.literal = None if self._slots else str(self._tokens[0])[:-1]
        self.wildcards: tuple[Wildcard, ...] = tuple(slot for slot in self._slots if isinstance(slot, Wildcard))

    def __repr__(self) -> str:
        return f"Pattern({self.text!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)

    @property
    def variables(self) -> set[str]:
        names = {slot.name for slot in self._slots if isinstance(slot, Variable)}
        return names.union(*(slot.variables for slot in self._slots if isinstance(slot, Formula)))

    @property
    def last_star(self) -> int | None:
        """The place among the wildcards of the `*` that `stack=` counts along."""
        return max((at for at, wildcard in enumerate(self.wildcards) if wildcard is Glob.STAR), default=None)

    @cached_property
    def required_words(self) -> set[str]:
        """Words of every key that matches. One that touches a wildcard may go on under it, so it is left out."""
        required: set[str] = set()
        for index, token in enumerate(self._tokens):
            if isinstance(token, str):
                open_start = index > 0 and self._tokens[index - 1] in (Glob.STAR, Glob.CHARACTER)
                open_end = self._tokens[index + 1 : index + 2] in ((Glob.STAR,), (Glob.CHARACTER,))
                for run in re.finditer("[A-Za-z]+|[0-9]+", token):
                    if not (open_start and run.start() == 0) and not (open_end and run.end() == len(token)):
                        required.update(words(run[0]))
        return required

    def check_can_match(self) -> None:
        """Refuses what only a target may hold."""
        for slot in self._slots:
            if isinstance(slot, Formula):
                raise CheckpointError(f"{slot.text} cannot be matched: arithmetic belongs on the target of a rule")
        if len(self._slots) > MAX_REPEATED_VARIABLES and len(repeated_variables(self._slots)) > MAX_REPEATED_VARIABLES:
            raise CheckpointError(f"a name may repeat at most {MAX_REPEATED_VARIABLES} of its variables")

    @cached_property
    def _scanner(self) -> Scanner:
        self.check_can_match()
        return Scanner(self._tokens)

    def matches(self, key: str) -> bool:
        return key == self.literal if self.literal is not None else self._scanner.scan(key) is not None

    def capture(self, key: str) -> Captures | None:
        if self.literal is not None:
            return Captures((), {}) if key == self.literal else None
        texts = self._scanner.scan(key)
        if texts is None:
            return None
        values: list[str | None] = []
        numbers: dict[str, str] = {}
        for slot, text in zip(self._slots, texts, strict=True):
            if isinstance(slot, Variable):
                numbers.setdefault(slot.name, text)
            elif slot is Glob.SEGMENTS:
                values.append(text[:-1] if text else None)
            else:
                values.append(text)
        return Captures(tuple(values), numbers)

    def substitute(self, captures: Captures) -> str:
        """The key that has these values. Raises if one does not fit its wildcard, as 'a.b' does not fit `*`."""
        if self.literal is not None:
            return self.literal
        values = iter(captures.values)
        parts = []
        for token in self._tokens:
            if isinstance(token, str):
                parts.append(token)
            elif isinstance(token, Variable):
                parts.append(captures.numbers[token.name])
            elif isinstance(token, Formula):
                parts.append(str(token.evaluate(captures.numbers)))
            else:
                parts.append(_fill(token, next(values)))
        key = "".join(parts)
        if not key:
            raise CheckpointError(f"{self.text!r} leaves no name")
        return key[:-1]


def _fill(wildcard: Wildcard, value: str | None) -> str:
    if wildcard is Glob.SEGMENTS:
        return "" if value is None else value + "."
    if isinstance(wildcard, range):
        if value is not None and is_number(value) and int(value) in wildcard:
            return value
        raise CheckpointError(f"{value or ''!r} is not in {spelling(wildcard)}; to renumber, use $L and ${{L+1}}")
    if value is None or "." in value or (wildcard is Glob.CHARACTER and len(value) != 1):
        unit = "segment" if wildcard is Glob.STAR else "character"
        raise CheckpointError(f"{value or ''!r} does not fit {spelling(wildcard)}, which is one {unit}")
    return value


class PatternSet:
    """The patterns of one argument, which `what` names. A str is one pattern, and None is no pattern."""

    def __init__(self, patterns: Patterns, what: str) -> None:
        self.patterns, self.what = [] if patterns is None else _parse_all(patterns, what), what
        self._literals = {pattern.literal for pattern in self.patterns if pattern.literal is not None}
        # Filed under its rarest word, a pattern is tried only on the keys that have that word.
        wild = [pattern for pattern in self.patterns if pattern.literal is None]
        uses = Counter(word for pattern in wild for word in pattern.required_words)
        self._by_word: dict[str, list[Pattern]] = {}
        for pattern in wild:
            self._by_word.setdefault(min(pattern.required_words, key=uses.__getitem__, default=""), []).append(pattern)

    def matches(self, key: str) -> bool:
        return key in self._literals or any(pattern.matches(key) for pattern in self._candidates(key))

    def unmatched(self, keys: Iterable[str]) -> list[str]:
        """The texts of the patterns that match none of `keys`."""
        present = set(keys)
        waiting = {pattern.text for pattern in self.patterns if pattern.literal is None}
        for key in present:
            if not waiting:
                break
            waiting -= {p.text for p in self._candidates(key) if p.text in waiting and p.matches(key)}
        return [p.text for p in self.patterns if (p.text in waiting if p.literal is None else p.literal not in present)]

    def _candidates(self, key: str) -> list[Pattern]:
        if not self._by_word:
            return []
        return [pattern for word in {"", *words(key)} for pattern in self._by_word.get(word, ())]


def _parse_all(texts: Iterable[str] | str, what: str) -> list[Pattern]:
    if isinstance(texts, bytes) or not isinstance(texts, Iterable):
        raise CheckpointError(f"{what} must be a pattern or a list of patterns, not {type(texts).__name__}")
    patterns, problems = [], []
    for text in [texts] if isinstance(texts, str) else texts:
        if not isinstance(text, str):
            problems.append(f"a pattern must be a str, not {type(text).__name__}")
            continue
        try:
            patterns.append(Pattern(text))
            patterns[-1].check_can_match()
        except CheckpointError as error:
            problems.append(f"{excerpt(text)!r}: {error}")
    if problems:
        raise refusal(f"Cannot read the patterns of {what}", problems)
    return list(dict.fromkeys(patterns))
