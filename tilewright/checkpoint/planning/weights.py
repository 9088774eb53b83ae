"""Fits what the rules made to the keys of a model."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy

from tilewright.checkpoint.arguments import Request
from tilewright.checkpoint.boxes import Shape
from tilewright.checkpoint.contents import Contents, Entry
from tilewright.checkpoint.errors import refusal
from tilewright.checkpoint.hooks.handover import Handover, fitted
from tilewright.checkpoint.hooks.rehearsal import Migration, rehearse
from tilewright.checkpoint.hooks.walking import overrides_load_state_dict
from tilewright.checkpoint.live import LiveModel, is_plain_entry
from tilewright.checkpoint.planning.plan import Deferred, Plan, Row
from tilewright.checkpoint.planning.pointwise import marks_among, supply_marks
from tilewright.checkpoint.planning.prefixes import without_wrappers, wrapped_prefixes
from tilewright.checkpoint.planning.rewriting import Rewriting, Supply, Whole, unwrapped
from tilewright.checkpoint.planning.transforms import Cast, Step, can_cast
from tilewright.checkpoint.rules.pool import MOST_HINTS
from tilewright.checkpoint.rules.rule import Rule
from tilewright.checkpoint.rules.suggestions import hint
from tilewright.checkpoint.selection import Selection, idle_patterns
from tilewright.checkpoint.tables.comparing import table_difference
from tilewright.checkpoint.tables.entries import Table
from tilewright.checkpoint.tensors import local_box
from tilewright.checkpoint.values import Values, same_bits
from tilewright.checkpoint.wrappers import WRAPPER_NAMES
from tilewright.common.dtypes import dtype_name
from tilewright.tables.table import KeyedTable


@dataclass
class WeightsPlan:
    """`values` has an entry for each key that is loaded. Of tied keys, each that has a source of its own is there.

    Those that are `computed` in the `migration` have a shape and a dtype, and no values that could be read.
    `wrapped` has the prefixes of the modules whose keys were stored with a wrapper's name.
    """

    plan: Plan = field(default_factory=Plan)
    values: dict[str, Step | Whole] = field(default_factory=dict)
    deferred: list[Deferred] = field(default_factory=list)
    migration: Migration | None = None
    wrapped: tuple[str, ...] = ()

    def check(self, heading: str) -> None:
        """Raises if there is any problem, including those that only stored values show."""
        if problems := [*self.plan.problems, *filter(None, (test() for test in self.deferred))]:
            raise refusal(heading, problems)


def plan_weights(contents: Contents, request: Request) -> WeightsPlan:
    """Rules apply first, then wrappers' names go, and then the modules' own loading code has its turn."""
    hidden = marks_among(contents.weights) if marks_among(request.model.entries) else {}
    weights = {key: entry for key, entry in contents.weights.items() if key not in hidden}
    best = None
    for reading in _readings(weights, request.model, bool(request.rules)):
        fit = _Fit(contents, weights, request, reading)
        if best is None or (fit.faults != best.faults and all(map(operator.le, fit.faults, best.faults))):
            best = fit
        if not any(best.faults):
            break
    assert best is not None
    if request.strict:
        best.result.plan.problems += best.strict_problems()
    return best.result


class _Reading(NamedTuple):
    """One way to understand a checkpoint's keys. `unwrap` is when wrappers' names leave them, relative to the rules.

    With `by_override`, the keys go through the model's own `load_state_dict` method.
    """

    unwrap: Literal["after", "before", "never"]
    by_override: bool


def _readings(keys: Collection[str], model: LiveModel, has_rules: bool) -> Iterator[_Reading]:
    """The usual reading comes first. Another is used only if it fits better."""
    can_override = model.module is not None and "" not in model.tables and overrides_load_state_dict(model.module)
    must_override = can_override and bool(model.made_by_hooks)
    yield _Reading("after", must_override)
    if any(not WRAPPER_NAMES.isdisjoint(key.split(".")) for key in keys):
        if has_rules:
            yield _Reading("before", must_override)
        # A hook may know `module` as the former name of a child.
        yield _Reading("never", must_override)
    if can_override and not must_override:
        yield _Reading("after", True)


class _Fit:
    """The plan by one reading. `faults` counts its problems, and the keys that are missing or unexpected."""

    def __init__(self, contents: Contents, weights: Mapping[str, Entry], request: Request, reading: _Reading) -> None:
        model, selection = request.model, request.selection
        self._model, self._selection, self._cast = model, selection, request.cast
        self._wrapped: tuple[str, ...] = ()
        shapes = {key: _shape_of(key, value) for key, value in model.entries.items()}
        tables = [key for key, entry in weights.items() if isinstance(entry, Table)]
        names = self._unwrapped(weights, tables) if reading.unwrap == "before" else {}
        self._rewriting = rewriting = Rewriting(weights, request.rules, shapes, names)
        # Patterns may name a key as it is at any stage.
        self._known = {**shapes, **rewriting.supplies}
        supplies = {
            key: each for key, each in rewriting.supplies.items() if key in shapes or not selection.skip.matches(key)
        }
        rewriting.supplies = supplies = self._without_wrappers(supplies) if reading.unwrap == "after" else supplies
        supply_marks(rewriting, marks_among(model.entries), contents.weights, contents.ambiguous, selection)
        self._known |= supplies
        spared = {key for key in shapes if key not in selection or key in rewriting.left_alone}
        self._migration = migration = rehearse(Handover(model, supplies, spared, contents, reading.by_override))
        rewriting.supplies = {key: each for key, each in supplies.items() if key not in migration.taken}
        rewriting.supplies |= migration.supplies
        plan = Plan(problems=rewriting.problems + migration.problems)
        self.result = WeightsPlan(plan, migration=migration, wrapped=self._wrapped)
        self._plan_model_keys()
        self._plan_other_keys()
        self.faults = len(plan.problems), len(plan.missing) + len(plan.unexpected)

    def strict_problems(self) -> list[str]:
        return [
            *idle_patterns(self._selection.only, self._known),
            *idle_patterns(self._selection.skip, self._known),
            *_mismatches(self.result.plan, self._rewriting, self._model.entries),
        ]

    def _unwrapped(self, keys: Collection[str], tables: Collection[str]) -> dict[str, str]:
        model = self._model
        names = without_wrappers(keys, model.entries, {*tables, *model.tables}, only_matches=model.module is None)
        self._wrapped = wrapped_prefixes(names)
        return names

    def _without_wrappers(self, supplies: dict[str, Supply]) -> dict[str, Supply]:
        """What a rule has brought to a key of the model stays there."""
        settled = {key for key, supply in supplies.items() if supply.rules and key in self._model.entries}
        tables = [key for key, (value, _) in supplies.items() if value and isinstance(unwrapped(value), Table)]
        names = self._unwrapped([key for key in supplies if key not in settled], tables)
        names = {key: name for key, name in names.items() if name not in settled}
        return {names.get(key, key): supply for key, supply in supplies.items()}

    def _plan_model_keys(self) -> None:
        model, selection, rewriting, migration = self._model, self._selection, self._rewriting, self._migration
        result, plan = self.result, self.result.plan
        # By the first key of a tie: the key that loads it, and the rule that keeps it.
        supplied = [key for key in model.entries if key in rewriting.supplies and key in selection]
        twins = {model.ties[key][0]: key for key in reversed(supplied)}
        keepers = {model.ties[key][0]: rule for key, rule in rewriting.left_alone.items()}
        for key, tied in model.ties.items():
            supply, target = rewriting.supplies.get(key), migration.reshaped.get(key, model.entries[key])
            layout = describe(target) if _shape_of(key, target) is not None or key in model.tables else ""
            if key not in selection:
                plan.rows.append(Row(key, "skip", layout))
            elif supply is not None:
                if key in rewriting.left_alone:
                    plan.problems.append(f"two sources for {key!r}: {supply}, and {rewriting.left_alone[key]}")
                elif isinstance(supply.value, Whole) and key in migration.used and key in model.made_by_hooks:
                    # Such as a quantized weight, which only its module's code can unpack.
                    result.values[key] = supply.value
                elif supply.value is not None:
                    _accept(result, key, supply, target, self._cast or key in migration.converted)
                if key in migration.computed and key in result.values:
                    plan.rows.append(Row(key, "hook", layout))
                else:
                    plan.rows.append(_supplied_row(key, "load" if key in result.values else "refused", layout, supply))
            elif twin := twins.get(tied[0]):
                plan.rows.append(Row(key, "tied", layout, (twin,)))
            elif rule := keepers.get(tied[0]):
                plan.rows.append(Row(key, "keep", layout, lines=(rule.line,)))
            elif key in migration.excused:
                plan.rows.append(Row(key, "hook" if key in migration.extra_states else "keep", layout))
            else:
                plan.rows.append(Row(key, "missing", layout))
                plan.missing.append(key)
            if len(tied) > 1 and key == tied[-1]:
                _check_tie(
                    result, [each for each in tied if each not in migration.computed], target, rewriting, selection
                )

    def _plan_other_keys(self) -> None:
        plan, migration = self.result.plan, self._migration
        for key, supply in self._rewriting.supplies.items():
            if key not in self._model.entries and key in self._selection and supply.value is not None:
                plan.rows.append(_supplied_row(key, "unexpected", describe(supply.value), supply))
                plan.unexpected.append(key)
        for action, found, listed in (
            ("missing", migration.missing, plan.missing),
            ("unexpected", migration.unexpected, plan.unexpected),
        ):
            for key in filter(self._selection.__contains__, found):
                plan.rows.append(Row(key, action))
                listed.append(key)
        for key, supply in migration.handover.given.items():
            if key in migration.taken and key not in migration.used and key not in self._model.entries:
                plan.rows.append(_supplied_row(key, "hook", describe(supply.value), supply))
        plan.rows += _dropped_rows(self._rewriting)


def _shape_of(key: str, value: Any) -> Shape | None:
    return tuple(value.shape) if is_plain_entry(key, value) and not is_lazy(value) else None


def plan_conversion(weights: Mapping[str, Entry], rules: Sequence[Rule]) -> WeightsPlan:
    """Without a model, whatever the rules make is wanted."""
    rewriting = Rewriting(weights, rules, None)
    result = WeightsPlan(Plan(problems=rewriting.problems))
    for key, supply in rewriting.supplies.items():
        if isinstance(supply.value, Step) and supply.value.has_gaps:
            result.plan.problems.append(f"{key!r}, from {supply}, has new rows, and only a model has values for them")
        elif supply.value is not None:
            result.values[key] = supply.value
        action = "load" if key in result.values else "refused"
        result.plan.rows.append(_supplied_row(key, action, describe(supply.value), supply))
    result.plan.rows += _dropped_rows(rewriting)
    return result


def describe(value: Any) -> str:
    """The dtype and shape of a tensor, whether in memory or stored."""
    value = value.stored if isinstance(value, Whole) else value
    if isinstance(value, KeyedTable):
        return f"table of {dtype_name(value.weight.dtype)} [*, {value.embedding_dim}]"
    if isinstance(value, Table):
        return f"table of {dtype_name(value.dtype)} {list(value.shape)}"
    return f"{dtype_name(value.dtype)} {list(value.shape)}" if hasattr(value, "dtype") else ""


def _supplied_row(key: str, action: str, layout: str, supply: Supply) -> Row:
    return Row(key, action, layout, tuple(supply.stored_keys), tuple(rule.line for rule in supply.rules))


def _dropped_rows(rewriting: Rewriting) -> list[Row]:
    return [Row(key, "drop", lines=(rule.line,)) for key, rule in rewriting.dropped.items()]


def _accept(result: WeightsPlan, key: str, supply: Supply, target: Any, cast: bool) -> None:
    value, problems = supply.value, result.plan.problems
    assert value is not None
    if isinstance(target, KeyedTable) or isinstance(unwrapped(value), Table):
        if problem := _table_misfit(key, supply, unwrapped(value), target, cast):
            problems.append(problem)
        else:
            result.values[key] = value
    elif not is_plain_entry(key, target):
        result.values[key] = value
    elif isinstance(value, Whole):
        problems.append(f"{key!r} is a tensor in the model, and {supply} is none")
    elif is_lazy(target):
        problems.append(f"{key!r} has no shape yet. Run the lazy module once first")
    elif (value := fitted(value, target.shape)).shape != target.shape:
        problems.append(f"wrong shape: {key!r} is {list(target.shape)}, and {supply} is {list(value.shape)}")
    elif value.dtype != target.dtype and not (cast and can_cast(value.dtype, target.dtype)):
        dtypes = f"{key!r} is {dtype_name(target.dtype)}, and {supply} is {dtype_name(value.dtype)}"
        remedy = "cast=True allows that" if can_cast(value.dtype, target.dtype) else "torch cannot convert it"
        problems.append(f"wrong dtype: {dtypes}; {remedy}")
    else:
        result.values[key] = value if value.dtype == target.dtype else Cast(value, target.dtype)


def _table_misfit(key: str, supply: Supply, saved: Entry, target: Any, cast: bool) -> str | None:
    if not isinstance(target, KeyedTable):
        return f"{supply} is a hash table, and {key!r} in the model is none"
    if not isinstance(saved, Table):
        return f"{key!r} is a hash table in the model, and {supply} is none"
    if problem := saved.problem_in(target.placement):
        return f"the table {key!r} cannot be loaded: {problem}"
    if saved.shape[1] != target.embedding_dim:
        return f"wrong width: the table {key!r} has rows of {target.embedding_dim}, and {supply} of {saved.shape[1]}"
    if saved.dtype != target.weight.dtype and not cast:
        dtypes = f"{key!r} is {dtype_name(target.weight.dtype)}, and {supply} is {dtype_name(saved.dtype)}"
        return f"wrong dtype: {dtypes}; cast=True allows that"
    return None


def _check_tie(
    result: WeightsPlan, tied: list[str], tensor: Tensor, rewriting: Rewriting, selection: Selection
) -> None:
    """One tensor of the model may have several sources only if they are equal."""
    steps = {key: value for key in tied if (value := result.values.get(key)) is not None}
    if not steps:
        return
    first, *others = steps

    def conflict(other: str, source: object) -> str:
        return f"two sources for the tied {first!r} and {other!r}: {rewriting.supplies[first]}, and {source}"

    def compare(other: str) -> str | None:
        one, another = unwrapped(steps[first]), unwrapped(steps[other])
        if isinstance(one, Table) and isinstance(another, Table):
            differ = bool(table_difference(one, another))
        else:
            assert isinstance(one, Values) and isinstance(another, Values)
            differ = not same_bits(*(each.read(local_box(tensor, first)) for each in (one, another)))
        return f"{conflict(other, rewriting.supplies[other])}, which differ" if differ else None

    for other in tied:
        if other in rewriting.left_alone and other not in rewriting.supplies and other in selection:
            result.plan.problems.append(conflict(other, rewriting.left_alone[other]))
    for other in others:
        if unwrapped(steps[first]) is not unwrapped(steps[other]):
            result.deferred.append(partial(compare, other))


def _mismatches(plan: Plan, rewriting: Rewriting, model_keys: Collection[str]) -> list[str]:
    """The likely partner of a missing key is an unexpected one, and the other way round."""
    problems = []
    for number, key in enumerate(plan.missing):
        nearest = hint(key, plan.unexpected or rewriting.supplies) if number < MOST_HINTS else ""
        problems.append(f"missing: nothing in the checkpoint gives {key!r}{nearest}")
    for number, key in enumerate(plan.unexpected):
        supply = rewriting.supplies.get(key)
        origin = f", from {supply}" if supply and (supply.rules or supply.stored_keys != [key]) else ""
        nearest = hint(key, plan.missing or model_keys) if number < MOST_HINTS else ""
        problems.append(f"unexpected: the model has no {key!r}{origin}{nearest}")
    return problems
