"""Runs rules, in order, over the weights of a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.checkpoint.boxes import Shape
from tilewright.checkpoint.contents import Entry, Opaque
from tilewright.checkpoint.errors import listed
from tilewright.checkpoint.planning import operations
from tilewright.checkpoint.planning.operations import Misfit
from tilewright.checkpoint.planning.transforms import Source, Step, sources_of
from tilewright.checkpoint.rules.matching import match_rule
from tilewright.checkpoint.rules.pool import KeyPool
from tilewright.checkpoint.rules.rule import NO_OPTIONS, Kind, Match, Rule


class Whole(NamedTuple):
    """An entry that is no tensor, under the key that it was stored with."""

    key: str
    stored: Opaque


def origins_of(value: Step | Whole) -> Sequence[Source | Whole]:
    """The stored entries that `value` is made of."""
    return [value] if isinstance(value, Whole) else sources_of(value)


def unwrapped(value: Step | Whole) -> Entry:
    """An entry that no rule changed is the stored object itself, which keeps ties."""
    return value.stored if isinstance(value, Source | Whole) else value


class Supply(NamedTuple):
    """What stands under a key, and the rules that put it there. `value` is None after a problem was reported."""

    value: Step | Whole | None
    rules: tuple[Rule, ...] = ()

    @property
    def stored_keys(self) -> list[str]:
        return [] if self.value is None else [origin.key for origin in origins_of(self.value)]

    def __str__(self) -> str:
        named = listed(self.stored_keys, most=3) if self.stored_keys else ""
        if not self.rules:
            return f"the checkpoint's own {named}"
        return f"{named} by {self.rules[-1]}" if named else str(self.rules[-1])


class Rewriting:
    """`shapes` has the model's keys, with None for entries that are no tensors. Without a model it is None itself.

    Rules know a stored key by its entry in `names`, if it has one.
    """

    def __init__(
        self,
        weights: Mapping[str, Entry],
        rules: Sequence[Rule],
        shapes: Mapping[str, Shape | None] | None,
        names: Mapping[str, str] | None = None,
    ) -> None:
        self.supplies = {
            (names or {}).get(key, key): Supply(Whole(key, entry) if isinstance(entry, Opaque) else Source(key, entry))
            for key, entry in weights.items()
        }
        self.dropped: dict[str, Rule] = {}
        self.left_alone: dict[str, Rule] = {}
        self.problems: list[str] = []
        self._shapes = shapes or {}
        if rules:
            self._pool, self._model_keys = KeyPool(self.supplies), KeyPool(self._shapes)
        for rule in rules:
            if shapes is not None or rule.kind is not Kind.KEEP:
                self._run(rule)

    def _run(self, rule: Rule) -> None:
        def stack_length(key: str) -> int:
            try:
                step = operations.prepared(key, self._tensor(key), rule.transposed[0], rule.options)
                return step.shape[operations.checked_axis(key, step.shape, rule.options.stack or 0)]
            except Misfit:
                # Applying the match reports the cause.
                return 1

        matches, problems = match_rule(rule, self._pool, self._model_keys, stack_length)
        self.problems += problems
        if rule.kind is Kind.KEEP:
            self.left_alone.update({key: rule for match in matches for key in match.targets})
            return
        made = [pair for match in matches for pair in zip(match.targets, self._results(rule, match), strict=True)]
        for key in dict.fromkeys(key for match in matches for key in match.sources):
            del self.supplies[key]
            self._pool.remove(key)
            if rule.kind is Kind.DROP:
                self.dropped[key] = rule
        for key, supply in made:
            if key in self.supplies:
                self.problems.append(f"two sources for {key!r}: {self.supplies[key]}, and {supply}")
                supply = Supply(None, supply.rules)
            else:
                self._pool.add(key)
            self.supplies[key] = supply

    def _results(self, rule: Rule, match: Match) -> list[Supply]:
        sources = [self.supplies[key] for key in match.sources]
        earlier = {id(each): each for source in sources for each in source.rules[-operations.MOST_STEPS :]}
        rules = (*earlier.values(), rule)
        values: Sequence[Step | Whole | None] = [None] * len(match.targets)
        if rule.kind in (Kind.RENAME, Kind.COPY) and rule.options == NO_OPTIONS and not any(rule.transposed):
            values = [sources[0].value] * len(match.targets)
        elif rule.kind is not Kind.DROP and all(source.value is not None for source in sources):
            try:
                steps = [self._tensor(key) for key in match.sources]
                values = operations.apply(rule, match, steps, [self._shapes.get(key) for key in match.targets])
            except Misfit as misfit:
                self.problems.append(f"{rule}: {misfit}")
        return [Supply(value, rules) for value in values]

    def _tensor(self, key: str) -> Step:
        value = self.supplies[key].value
        if not isinstance(value, Step):
            raise Misfit(f"{key!r} is not a tensor, so it can only be renamed, copied or dropped")
        return value
