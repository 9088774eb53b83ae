"""A parsed rule, and one application of it."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from tilewright.checkpoint.rules.patterns import Pattern


class Kind(Enum):
    RENAME = auto()  # one to one
    MERGE = auto()  # several to one, with axis= or fused_qkv
    SPLIT = auto()  # one to several, likewise
    STACK = auto()
    UNSTACK = auto()
    COPY = auto()
    DROP = auto()
    KEEP = auto()


@dataclass(frozen=True)
class Options:
    """As written, and consistent with each other. Axes may be negative. `dtype` names an attribute of torch."""

    axis: int = 0
    sizes: tuple[int, ...] | None = None
    interleave: int = 1
    heads: tuple[int, int] | None = None  # num_heads and num_kv_heads of fused_qkv
    stack: int | None = None
    column_major: bool = False
    permute: tuple[int, ...] | None = None
    reshape: tuple[int, ...] | None = None
    dtype: str | None = None
    resize: int | None = None


NO_OPTIONS = Options()


@dataclass(frozen=True)
class Rule:
    """`transposed` tells which sources carry `^T`. The side of a rule that is `_` has no patterns."""

    line: int
    text: str
    kind: Kind
    sources: tuple[Pattern, ...]
    transposed: tuple[bool, ...]
    targets: tuple[Pattern, ...]
    options: Options

    def __str__(self) -> str:
        return f"line {self.line} ({self.text})"


class Match(NamedTuple):
    """Keys in the order of the rule's names. A stack has its sources, and an unstack its targets, in numeric order."""

    sources: tuple[str, ...]
    targets: tuple[str, ...]
