"""Reads `sources -> targets, options  # comment`."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.checkpoint.errors import CheckpointError, refusal
from tilewright.checkpoint.rules.lines import rule_lines
from tilewright.checkpoint.rules.options import FLAGS, kind_of, options_for, read_options
from tilewright.checkpoint.rules.patterns import Pattern, excerpt
from tilewright.checkpoint.rules.rule import NO_OPTIONS, Kind, Rule
from tilewright.checkpoint.rules.tokens import QUOTED

MAX_LINE_LENGTH = 65_536

# Long rule sets are generated, and nearly all their lines are of this form.
_PLAIN_RENAME = re.compile(r"(([^\W_][\w.]*+) ?-> ?([^\W_][\w.]*+))\s*+(?:#|\Z)")
_QUOTED_OR_COMMENT = re.compile(rf"{QUOTED}|#.*", re.DOTALL)
_BRACKETED = re.compile(r"\[[^\[\]>]*\]|\$\{[^{}>]*\}|(?<==)\s*\([^()>]*\)")
_NEEDS_QUOTES = re.compile("[\\s^\u2018\u2019\u201c\u201d]")
_UNDECODED = re.compile("[\udc80-\udcff]")


class _Span(NamedTuple):
    """Part of a line. `syntax` is as long as `text`, with what lies in quotes or brackets blotted out."""

    text: str
    syntax: str

    def cut(self, start: int, stop: int) -> _Span:
        text = self.text[start:stop]
        start += len(text) - len(text.lstrip())
        text = text.strip()
        return _Span(text, self.syntax[start : start + len(text)])

    def split(self, separator: str) -> list[_Span]:
        spans, start = [], 0
        for piece in self.syntax.split(separator):
            spans.append(self.cut(start, start + len(piece)))
            start += len(piece) + len(separator)
        return spans


def parse_rules(rules: Sequence[str] | str | os.PathLike[str] | None) -> list[Rule]:
    """A str is the text of the rules, and a `Path` a file of them. Every faulty line is reported in one error."""
    if rules is None:
        return []
    parsed, problems = [], []
    for number, line in rule_lines(rules):
        try:
            parsed.append(_parse_line(number, line))
        except CheckpointError as error:
            shown = excerpt(line)
            problems.append(f"line {number} ({shown if shown.isprintable() else repr(shown)}): {error}")
    if problems:
        place = f" in {os.fspath(rules)!r}" if isinstance(rules, os.PathLike) else ""
        raise refusal(f"Cannot read the rules{place}", problems)
    return parsed


def _parse_line(number: int, line: str) -> Rule:
    if plain := _PLAIN_RENAME.match(line):
        return Rule(number, plain[1], Kind.RENAME, (Pattern(plain[2]),), (False,), (Pattern(plain[3]),), NO_OPTIONS)
    whole = _without_comment(line)
    sides = whole.split("->")
    if len(sides) != 2:
        raise CheckpointError(f"a rule is `checkpoint names -> model names`, with one ->, not {len(sides) - 1}")
    left, right = (side.split(",") for side in sides)
    if len(right) > 1 and not right[-1].text:
        right.pop()  # a trailing comma
    # The first item is a name even if it reads `copy`.
    names = next((at for at, item in enumerate(right) if "=" in item.syntax or (at and item.text in FLAGS)), len(right))
    if names == 0 or any("=" in item.syntax for item in left):
        raise CheckpointError("options follow the model's names, after a comma; quote a name that contains =")
    if any(item.syntax.endswith("^T") for item in right):
        raise CheckpointError("^T belongs on a name left of ->")
    given = read_options(_option_text(item) for item in right[names:])
    transposed = tuple(item.syntax.endswith("^T") for item in left)
    sources = _names([item.cut(0, -2) if flag else item for item, flag in zip(left, transposed, strict=True)])
    targets = _names(right[:names])
    if not sources and not targets:
        raise CheckpointError("_ cannot be on both sides")
    if any(transposed) and not (sources and targets):
        raise CheckpointError("^T has no effect beside _")
    kind = kind_of(sources, targets, given)
    options = options_for(kind, max(len(sources), len(targets)), given)
    for pattern in sources or targets:
        pattern.check_can_match()
    if sources and targets:
        _check_wildcards(kind, sources, targets)
        _check_variables(sources, targets)
    return Rule(number, whole.text, kind, sources, transposed[: len(sources)], targets, options)


def _without_comment(line: str) -> _Span:
    syntax = _QUOTED_OR_COMMENT.sub(lambda found: "" if found[0][0] == "#" else "x" * len(found[0]), line)
    if len(syntax) > MAX_LINE_LENGTH:
        raise CheckpointError(f"a rule may have at most {MAX_LINE_LENGTH:,} characters, not {len(syntax):,}")
    if '"' in syntax or "'" in syntax:
        raise CheckpointError("a quote is never closed")
    if _UNDECODED.search(line, 0, len(syntax)):
        raise CheckpointError("this is not UTF-8: save the file in that encoding")
    syntax = _BRACKETED.sub(lambda found: "x" * len(found[0]), syntax)
    return _Span(line, syntax).cut(0, len(syntax))


def _option_text(item: _Span) -> str:
    if item.syntax.count("=") > 1 or len(item.syntax.partition("=")[0].split()) > 1:
        raise CheckpointError(f"a comma is missing in {excerpt(item.text)!r}")
    return item.text


def _names(items: list[_Span]) -> tuple[Pattern, ...]:
    if any(item.text == "_" for item in items):
        if len(items) > 1:
            raise CheckpointError('_ must be alone on its side; write "_" for a key of that name')
        return ()
    for item in items:
        if odd := _NEEDS_QUOTES.search(item.syntax):
            advice = "a comma is missing" if odd[0].isspace() else "write ^T" if odd[0] == "^" else "use plain quotes"
            raise CheckpointError(f"{excerpt(item.text)!r} contains {odd[0]!r}: {advice}, or the name needs quotes")
    return tuple(Pattern(item.text) for item in items)


def _check_wildcards(kind: Kind, sources: tuple[Pattern, ...], targets: tuple[Pattern, ...]) -> None:
    if kind in (Kind.STACK, Kind.UNSTACK):
        many, one = (sources[0], targets[0]) if kind is Kind.STACK else (targets[0], sources[0])
        if len(many.wildcards) != len(one.wildcards) + 1 or many.last_star is None:
            raise CheckpointError("stack= needs exactly one more wildcard, a *, in one name than in the other")
        return
    first = sources[0]
    for other in (*sources[1:], *targets):
        if len(other.wildcards) != len(first.wildcards):
            raise CheckpointError(
                f"the counts of wildcards must agree, but {first.text!r} has {len(first.wildcards)} "
                f"and {other.text!r} has {len(other.wildcards)}"
            )


def _check_variables(sources: tuple[Pattern, ...], targets: tuple[Pattern, ...]) -> None:
    if not any("$" in pattern.text for pattern in (*sources, *targets)):
        return
    captured = set().union(*(source.variables for source in sources))
    if all(source.variables != captured for source in sources):
        raise CheckpointError(f"one name left of -> must have all of ${', $'.join(sorted(captured))}")
    for target in targets:
        if unknown := sorted(target.variables - captured):
            stem = max((name for name in captured if unknown[0].startswith(name)), key=len, default=None)
            advice = f"; did you mean ${{{stem}}}{unknown[0].removeprefix(stem)}?" if stem else ""
            raise CheckpointError(f"${unknown[0]} is not captured left of ->{advice}")
