"""Finds every application of one rule."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.rules.arithmetic import is_number
from tilewright.checkpoint.rules.patterns import Captures, Pattern
from tilewright.checkpoint.rules.pool import KeyPool
from tilewright.checkpoint.rules.rule import Kind, Match, Rule

_Group = tuple[tuple[str, ...], Captures]  # the sources of one match, and the values that name its targets


def match_rule(
    rule: Rule, pool: KeyPool, model_keys: KeyPool, stack_length: Callable[[str], int]
) -> tuple[list[Match], list[str]]:
    """The matches, in the order of the pool, and the problems. Neither pool gains or loses a key.

    `stack_length` gives the number of targets of a key that is unstacked. A `CheckpointError` from it is a problem.
    """
    problems: list[str] = []
    if rule.kind is Kind.DROP:
        matches = [Match((key,), ()) for key in _select(rule.sources, pool, "checkpoint", problems)]
    elif rule.kind is Kind.KEEP:
        matches = [Match((), (key,)) for key in _select(rule.targets, model_keys, "model", problems)]
    else:
        matches = []
        for sources, captures in _groups(rule, pool, problems):
            try:
                matches.append(Match(sources, _targets(rule, sources[0], captures, stack_length)))
            except CheckpointError as error:
                problems.append(f"for {sources[0]!r}, {error}")
        if not matches and not problems:
            problems = [
                _no_match(source, pool, "checkpoint") for source in rule.sources if not any(_found(source, pool))
            ]
            problems = problems or ["its names match no keys of the checkpoint with the same wildcard values"]
    return matches, [f"{rule}: {problem}" for problem in problems]


def _found(pattern: Pattern, pool: KeyPool) -> Iterator[tuple[str, Captures]]:
    for key in pool.candidates(pattern):
        if (captures := pattern.capture(key)) is not None:
            yield key, captures


def _no_match(pattern: Pattern, pool: KeyPool, owner: str) -> str:
    return f"{pattern.text!r} matches no key of the {owner}{pool.hint(pattern.text)}"


def _select(patterns: tuple[Pattern, ...], pool: KeyPool, owner: str, problems: list[str]) -> list[str]:
    selected: list[str] = []
    for pattern in patterns:
        keys = [key for key in pool.candidates(pattern) if pattern.matches(key)]
        if not keys:
            problems.append(_no_match(pattern, pool, owner))
        selected += keys
    return list(dict.fromkeys(selected))


def _groups(rule: Rule, pool: KeyPool, problems: list[str]) -> Iterator[_Group]:
    if rule.kind is Kind.MERGE:
        return _merges(rule.sources, pool, problems)
    if rule.kind is Kind.STACK:
        return _stacks(rule.sources[0], pool, problems)
    return (((key,), captures) for key, captures in _found(rule.sources[0], pool))


def _merges(patterns: tuple[Pattern, ...], pool: KeyPool, problems: list[str]) -> Iterator[_Group]:
    """Every name that has all the variables looks for its partners, so that a lone k is noticed as a lone q is."""
    variables = set().union(*(pattern.variables for pattern in patterns))
    seen: set[tuple[str, ...]] = set()
    users: dict[str, tuple[str, ...]] = {}
    for index, leader in enumerate(patterns):
        if leader.variables != variables:
            continue
        known = {keys[index] for keys in seen}
        for key, captures in _found(leader, pool):
            if key in known:
                continue
            try:
                keys = tuple(key if pattern is leader else pattern.substitute(captures) for pattern in patterns)
            except CheckpointError:
                continue  # another name's range leaves this key out of the rule
            seen.add(keys)
            if absent := [partner for partner in keys if partner not in pool]:
                names = " and ".join(map(repr, absent))
                problems.append(f"the checkpoint has no {names} to merge with {key!r}{pool.hint(absent[0])}")
            elif used := next((source for source in keys if source in users), None):
                problems.append(f"{used!r} is a source twice, in {list(users[used])} and in {list(keys)}")
            else:
                users.update(dict.fromkeys(keys, keys))
                yield keys, captures


def _stacks(pattern: Pattern, pool: KeyPool, problems: list[str]) -> Iterator[_Group]:
    star = pattern.last_star
    assert star is not None
    stacks: dict[object, tuple[Captures, list[tuple[str, str]]]] = {}
    for key, (values, numbers) in _found(pattern, pool):
        others = Captures(values[:star] + values[star + 1 :], numbers)
        _, members = stacks.setdefault((others.values, *numbers.values()), (others, []))
        members.append((values[star] or "", key))
    for others, members in stacks.values():
        by_number: dict[int, str] = {}
        faults = []
        for digits, key in members:
            if not is_number(digits):
                faults.append(f"cannot stack {key!r}: {digits!r} is not a number")
            elif (first := by_number.setdefault(int(digits), key)) != key:
                faults.append(f"cannot stack both {first!r} and {key!r} as number {int(digits)}")
        gap = next((number for number in range(len(by_number)) if number not in by_number), None)
        if gap is not None:
            absent = pattern.substitute(_with_number(others, star, gap))
            faults.append(f"the stack goes up to {by_number[max(by_number)]!r}, but {absent!r} is missing")
        problems += faults
        if not faults:
            yield tuple(by_number[number] for number in range(len(by_number))), others


def _with_number(captures: Captures, place: int, number: int) -> Captures:
    return Captures((*captures.values[:place], str(number), *captures.values[place:]), captures.numbers)


def _targets(rule: Rule, source: str, captures: Captures, stack_length: Callable[[str], int]) -> tuple[str, ...]:
    if rule.kind is not Kind.UNSTACK:
        return tuple(target.substitute(captures) for target in rule.targets)
    target, star = rule.targets[0], rule.targets[0].last_star
    assert star is not None
    return tuple(target.substitute(_with_number(captures, star, number)) for number in range(stack_length(source)))
