"""The keys that a mistaken key or pattern most likely meant."""

from __future__ import annotations

import heapq
import re
from collections.abc import Collection
from difflib import SequenceMatcher

_SHORTLIST = 60  # keys that get the costly comparison
_MOST_PIECES = 10  # each may cost a pass over all keys
_COMPARED_LENGTH = 120
_LEAST_LIKENESS = 0.6
_WILDCARD = re.compile(r"\*+|\?|\[[0-9]+-[0-9]+\]|\$\w+|\$\{[^}]*\}")


def nearest(text: str, keys: Collection[str], count: int = 3) -> list[str]:
    """Up to `count` keys that resemble a key or a pattern, best first."""
    fragments = _WILDCARD.split(text.strip("\"'")[-_COMPARED_LENGTH:])
    plain = "".join(fragments).replace("..", ".").strip(".")
    if not plain:
        return []
    shortlist = _shortlist(fragments, len(plain), list(keys), max(count, _SHORTLIST))
    likeness = {key: _likeness(plain, key, is_pattern=len(fragments) > 1) for key in shortlist}
    alike = [key for key in likeness if likeness[key] >= _LEAST_LIKENESS]
    return sorted(alike, key=lambda key: (-likeness[key], key))[:count]


def hint(text: str, keys: Collection[str]) -> str:
    """The end of a message: "; nearest: 'a', 'b'", or nothing."""
    found = nearest(text, keys)
    return f"; nearest: {', '.join(map(repr, found))}" if found else ""


def _shortlist(fragments: list[str], length: int, keys: list[str], size: int) -> list[str]:
    """Narrows the keys by each piece of the text that some of them have. A misspelt piece narrows nothing."""
    wider: list[str] = []
    for piece in _pieces(fragments):
        if len(keys) <= size:
            break
        if holders := [key for key in keys if piece in key]:
            wider, keys = keys, holders
    if len(keys) > size:
        return heapq.nsmallest(size, keys, key=lambda key: abs(len(key) - length))
    return list(dict.fromkeys(keys + wider[:size]))[:size]


def _pieces(fragments: list[str]) -> list[str]:
    """Whole fragments, then segments with their dots, then words. Numbers, which tell keys apart best, lead."""
    segments = [found[1] for part in fragments for found in re.finditer(r"(?=((?:^|\.)[^.]+\.?))", part)]
    segments.sort(key=lambda segment: not re.search("[0-9]", segment))
    words = [word for part in fragments for word in re.findall(r"[0-9]+|[^\W\d_]+", part)]
    pieces = dict.fromkeys([*fragments, *segments, *words])
    return [piece for piece in pieces if piece.strip(".")][:_MOST_PIECES]


def _likeness(plain: str, key: str, *, is_pattern: bool) -> float:
    plain, key = plain.lower(), key[-_COMPARED_LENGTH:].lower()
    shared = sum(block.size for block in SequenceMatcher(None, plain, key, autojunk=False).get_matching_blocks())
    ratio = 2 * shared / (len(plain) + len(key))
    if plain == key or key.endswith("." + plain) or plain.endswith("." + key):
        return 1 + ratio  # only a prefix such as `module.` differs
    # What a key has beyond a pattern's own text may lie under a wildcard, so it counts for less.
    return (ratio + 2 * shared / len(plain)) / 3 if is_pattern else ratio
