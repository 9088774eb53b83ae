"""The parts of a pattern.

Tokens describe a key with a dot after its last segment too. Every segment then ends in a dot, and `**`, which owns
the dots of its segments, leaves none behind when it is empty.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from enum import Enum

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.rules.arithmetic import VARIABLE, Formula, parse_integer

QUOTED = r""""[^"]*"|'[^']*'"""

_PART = re.compile(
    rf"""(?P<plain>[^*?\[$"']+)|(?P<quoted>{QUOTED})|(?P<glob>\*+|\?)|\[(?P<range>[^\]]*)\]"""
    rf"|\$(?P<variable>{VARIABLE.pattern})|\$\{{(?P<braced>[^}}]*)\}}"
)
_SPECIAL = re.compile(r"""[*?\[$"']""")
_RANGE = re.compile(r"\s*([0-9]+)\s*-\s*([0-9]+)\s*")
_QUOTE_IT = "quote the name if that is part of the key"


class Glob(Enum):
    CHARACTER = "?"
    STAR = "*"
    SEGMENTS = "**"


@dataclass(frozen=True)
class Variable:
    name: str


Wildcard = Glob | range
Token = str | Wildcard | Variable | Formula


def tokenize(text: str) -> tuple[Token, ...]:
    """Neighbouring literal text is one token."""
    if not _SPECIAL.search(text):
        return (text + ".",)
    tokens: list[Token] = []
    position = 0
    while position < len(text):
        part = _PART.match(text, position)
        if part is None:
            cause = "must be followed by NAME or {...}" if text[position] == "$" else "is never closed"
            raise CheckpointError(f"{text[position]} {cause}; {_QUOTE_IT}")
        _append(tokens, _token(part))
        position = part.end()
    _append(tokens, ".")
    return _give_dots_to_segments(tokens) if Glob.SEGMENTS in tokens else tuple(tokens)


def _append(tokens: list[Token], token: Token) -> None:
    if isinstance(token, str) and tokens and isinstance(tokens[-1], str):
        tokens[-1] += token
    elif token != "":
        tokens.append(token)


def _token(part: re.Match[str]) -> Token:
    kind = part.lastgroup or ""
    text = part[kind]
    if kind == "plain":
        return text
    if kind == "quoted":
        return text[1:-1]
    if kind == "glob":
        if len(text) > 2:
            raise CheckpointError(f"{text} is no wildcard: write * or **")
        return Glob(text)
    if kind == "range":
        return _range(text)
    return Variable(text.strip()) if VARIABLE.fullmatch(text.strip()) else Formula(text)


def _range(text: str) -> range:
    bounds = _RANGE.fullmatch(text)
    if bounds is None:
        raise CheckpointError(f"{f'[{text}]'!r} is no range of numbers like [0-11]; {_QUOTE_IT}")
    low, high = parse_integer(bounds[1]), parse_integer(bounds[2])
    if low > high:
        raise CheckpointError(f"the range [{low}-{high}] is empty: write [{high}-{low}]")
    return range(low, high + 1)


def _give_dots_to_segments(tokens: list[Token]) -> tuple[Token, ...]:
    result = list(tokens)
    for index, token in enumerate(tokens):
        if token is Glob.SEGMENTS:
            before, after = tokens[index - 1] if index else ".", tokens[index + 1]
            if not (isinstance(before, str) and before[-1] == "." and isinstance(after, str) and after[0] == "."):
                raise CheckpointError("** stands for whole segments, as in a.**.b; within a segment write *")
            result[index + 1] = after[1:]
    return tuple(token for token in result if token != "")


def spelling(wildcard: Wildcard) -> str:
    return f"[{wildcard.start}-{wildcard.stop - 1}]" if isinstance(wildcard, range) else wildcard.value
