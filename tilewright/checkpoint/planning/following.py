"""Optimizer state follows its weight through the operations that the rules applied to that weight."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from tilewright.checkpoint.contents import Entry, Group, Opaque, OptimizerContents
from tilewright.checkpoint.planning.fitting import Receiver, StateFit
from tilewright.checkpoint.planning.plan import Deferred
from tilewright.checkpoint.planning.rewriting import Whole, origins_of
from tilewright.checkpoint.planning.transforms import Source, Step, is_renamed_only, replay, sources_of
from tilewright.checkpoint.storage.codec import same_value
from tilewright.checkpoint.tables.entries import Keyed
from tilewright.checkpoint.values import Values

# These are counters even beside a weight that has no axes.
_COUNTERS = frozenset({"step", "mu_product", "eta", "mu"})
REMEDY = "; reset_state=[...] starts it afresh"


class Form(Enum):
    LIKE_WEIGHT = auto()
    SCALAR = auto()
    OTHER = auto()
    BY_KEY = auto()


class State(NamedTuple):
    form: Form
    entry: Entry


class SavedOptimizer:
    """Looks state up by the stored weight, not by its key, so that any key of a tie finds it."""

    def __init__(self, contents: OptimizerContents, weights: Mapping[str, Entry]) -> None:
        self.contents = contents
        self._states = {weights[key]: state for key, state in contents.state.items() if key in weights}
        self._groups = {weights[key]: group for group in contents.groups for key in group.keys if key in weights}
        self._fit = StateFit(self._states, contents.kind)
        # Read once for each group, and shared: not to be changed.
        self.options = functools.cache(lambda group: group.options.read(True))

    def knows(self, step: Step | Whole) -> bool:
        return any(each.stored in self._states or each.stored in self._groups for each in origins_of(step))

    def groups_of(self, step: Step | Whole) -> list[Group]:
        return [self._groups[each.stored] for each in origins_of(step) if each.stored in self._groups]

    def follow(
        self, key: str, step: Step | Whole, problems: list[str], deferred: list[Deferred], to: Receiver | None = None
    ) -> dict[str, State]:
        """The state of the weight `key` that `step` makes. It is empty if none was saved, or after a problem."""
        for origin in origins_of(step):
            if misfit := next(self._fit.misfits(origin.key, origin.stored, to), None):
                advice = "" if self.contents.kind else "; if you gave param_names=, check their order"
                problems.append(f"the optimizer state {misfit}{advice}{REMEDY}")
                return {}
        if isinstance(step, Whole):
            named = self._states.get(step.stored, {}).items()
            return {name: State(Form.BY_KEY if isinstance(e, Keyed) else Form.SCALAR, e) for name, e in named}
        states = {source: self._states.get(source.stored, {}) for source in sources_of(step)}
        first, *others = states
        for other in others:
            if states[other].keys() != states[first].keys():
                held = " and ".join(f"{each.key!r} has {sorted(states[each]) or 'none'}" for each in (first, other))
                problems.append(f"the optimizer state of {key!r} cannot be merged: {held}{REMEDY}")
                return {}
        followed = {}
        for name in states[first]:
            entries = {source: state[name] for source, state in states.items()}
            forms = {_form(name, entry, source) for source, entry in entries.items()}
            if forms == {Form.LIKE_WEIGHT}:
                tensors = {source: entry for source, entry in entries.items() if isinstance(entry, Values)}
                if len({tensor.dtype for tensor in tensors.values()}) > 1:
                    problems.append(f"the parts of {key!r} have {name!r} in different dtypes{REMEDY}")
                    return {}
                followed[name] = State(Form.LIKE_WEIGHT, replay(step, tensors.__getitem__))
            elif forms == {Form.SCALAR}:
                followed[name] = State(Form.SCALAR, entries[first])
                if others:
                    deferred.append(functools.partial(_unequal, key, name, entries))
            elif is_renamed_only(step):
                followed[name] = State(Form.OTHER, entries[first])
            else:
                problems.append(
                    f"the optimizer state {name!r} of {first.key!r} is not shaped like its weight, so it can follow "
                    f"a rename only, and {key!r} is more than that{REMEDY}"
                )
                return {}
        return followed


def differing_options(options: Sequence[dict[str, Any]]) -> str:
    """Empty if all agree."""
    first = options[0]
    for other in options[1:]:
        names = [name for name in first | other if not same_value(first.get(name), other.get(name))]
        if names:
            return ", ".join(f"{name} is {first.get(name)!r} and {other.get(name)!r}" for name in names)
    return ""


def read_entry(entry: Entry) -> Any:
    """A value that the caller may keep and change."""
    return entry.read(True) if isinstance(entry, Opaque) else entry.read().clone()


def _form(name: str, entry: Entry, weight: Source) -> Form:
    if isinstance(entry, Opaque):
        return Form.SCALAR if isinstance(entry.read(True), int | float | str | None) else Form.OTHER
    is_single = math.prod(entry.shape) == 1
    if entry.shape == weight.shape and not (is_single and name in _COUNTERS):
        return Form.LIKE_WEIGHT
    return Form.SCALAR if is_single and len(entry.shape) <= 1 else Form.OTHER


def _unequal(key: str, name: str, entries: dict[Source, Entry]) -> str | None:
    (first, expected), *others = ((source, _number(read_entry(entry))) for source, entry in entries.items())
    for other, found in others:
        if found != expected:
            values = f"{name!r} is {expected} for {first.key!r} and {found} for {other.key!r}"
            return f"the optimizer state of {key!r} cannot be merged: {values}{REMEDY}"
    return None


def _number(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value
