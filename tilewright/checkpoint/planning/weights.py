"""Fits what the rules made to the keys of a model."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from tilewright.checkpoint.contents import Entry
from tilewright.checkpoint.live import LiveModel, is_plain_entry, is_table
from tilewright.checkpoint.planning.plan import Deferred, Plan, Row
from tilewright.checkpoint.planning.rewriting import Rewriting, Supply, Whole
from tilewright.checkpoint.planning.transforms import Cast, Source, Step, can_cast
from tilewright.checkpoint.rules.pool import MOST_HINTS
from tilewright.checkpoint.rules.rule import Rule
from tilewright.checkpoint.rules.suggestions import hint
from tilewright.checkpoint.selection import Selection
from tilewright.checkpoint.tables.comparing import table_difference
from tilewright.checkpoint.tables.entries import Table
from tilewright.checkpoint.tensors import local_box
from tilewright.checkpoint.values import Values, same_bits
from tilewright.common.dtypes import dtype_name


@dataclass
class WeightsPlan:
    """`values` has an entry for each key that is loaded. Of tied keys, each that has a source of its own is there."""

    plan: Plan = field(default_factory=Plan)
    values: dict[str, Step | Whole] = field(default_factory=dict)
    deferred: list[Deferred] = field(default_factory=list)


def plan_weights(
    weights: Mapping[str, Entry],
    model: LiveModel,
    rules: Sequence[Rule],
    selection: Selection,
    strict: bool,
    cast: bool,
) -> WeightsPlan:
    shapes = {key: tuple(value.shape) if is_plain_entry(key, value) else None for key, value in model.entries.items()}
    rewriting = Rewriting(weights, rules, shapes)
    result = WeightsPlan(Plan(problems=rewriting.problems))
    plan = result.plan
    # By the first key of a tie: the key that loads it, and the rule that keeps it.
    twins = {model.ties[key][0]: key for key in reversed(shapes) if key in rewriting.supplies and key in selection}
    keepers = {model.ties[key][0]: rule for key, rule in rewriting.left_alone.items()}
    for key, tied in model.ties.items():
        supply = rewriting.supplies.get(key)
        layout = describe(model.entries[key]) if shapes[key] is not None or key in model.tables else ""
        if key not in selection:
            plan.rows.append(Row(key, "skip", layout))
        elif supply is not None:
            if key in rewriting.left_alone:
                plan.problems.append(f"two sources for {key!r}: {supply}, and {rewriting.left_alone[key]}")
            elif supply.value is not None:
                _accept(result, key, supply, model.entries[key], cast)
            plan.rows.append(supplied_row(key, "load" if key in result.values else "refused", layout, supply))
        elif twin := twins.get(tied[0]):
            plan.rows.append(Row(key, "tied", layout, (twin,)))
        elif rule := keepers.get(tied[0]):
            plan.rows.append(Row(key, "keep", layout, lines=(rule.line,)))
        else:
            plan.rows.append(Row(key, "missing", layout))
            plan.missing.append(key)
        if len(tied) > 1 and key == tied[-1]:
            _check_tie(result, tied, model.entries[key], rewriting, selection)
    for key, supply in rewriting.supplies.items():
        if key not in shapes and key in selection and supply.value is not None:
            plan.rows.append(supplied_row(key, "unexpected", describe(supply.value), supply))
            plan.unexpected.append(key)
    plan.rows += dropped_rows(rewriting)
    if strict:
        known = shapes | rewriting.supplies
        plan.problems += [
            *selection.idle_only(known),
            *selection.idle_skip(known),
            *_mismatches(plan, rewriting, shapes),
        ]
    return result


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
        result.plan.rows.append(supplied_row(key, action, describe(supply.value), supply))
    result.plan.rows += dropped_rows(rewriting)
    return result


def describe(value: Any) -> str:
    """The dtype and shape of a tensor, whether in memory or stored."""
    value = value.stored if isinstance(value, Whole) else value
    if is_table(value):
        return f"table of {dtype_name(value.weight.dtype)} [*, {value.embedding_dim}]"
    if isinstance(value, Table):
        return f"table of {dtype_name(value.dtype)} {list(value.shape)}"
    return f"{dtype_name(value.dtype)} {list(value.shape)}" if hasattr(value, "dtype") else ""


def supplied_row(key: str, action: str, layout: str, supply: Supply) -> Row:
    return Row(key, action, layout, tuple(supply.stored_keys), tuple(rule.line for rule in supply.rules))


def dropped_rows(rewriting: Rewriting) -> list[Row]:
    return [Row(key, "drop", lines=(rule.line,)) for key, rule in rewriting.dropped.items()]


def _accept(result: WeightsPlan, key: str, supply: Supply, target: Any, cast: bool) -> None:
    value, problems = supply.value, result.plan.problems
    assert value is not None
    if is_table(target) or isinstance(unwrapped(value), Table):
        if problem := _table_misfit(key, supply, unwrapped(value), target, cast):
            problems.append(problem)
        else:
            result.values[key] = value
    elif not is_plain_entry(key, target):
        result.values[key] = value
    elif isinstance(value, Whole):
        problems.append(f"{key!r} is a tensor in the model, and {supply} is none")
    elif value.shape != target.shape:
        problems.append(f"wrong shape: {key!r} is {list(target.shape)}, and {supply} is {list(value.shape)}")
    elif value.dtype != target.dtype and not (cast and can_cast(value.dtype, target.dtype)):
        dtypes = f"{key!r} is {dtype_name(target.dtype)}, and {supply} is {dtype_name(value.dtype)}"
        remedy = "cast=True allows that" if can_cast(value.dtype, target.dtype) else "torch cannot convert it"
        problems.append(f"wrong dtype: {dtypes}; {remedy}")
    else:
        result.values[key] = value if value.dtype == target.dtype else Cast(value, target.dtype)


def _table_misfit(key: str, supply: Supply, saved: Entry, target: Any, cast: bool) -> str | None:
    if not is_table(target):
        return f"{supply} is a hash table, and {key!r} in the model is none"
    if not isinstance(saved, Table):
        return f"{key!r} is a hash table in the model, and {supply} is none"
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


def unwrapped(value: Step | Whole) -> Entry:
    """An entry that no rule changed is the stored object itself, which keeps ties."""
    return value.stored if isinstance(value, Source | Whole) else value


def _mismatches(plan: Plan, rewriting: Rewriting, model_keys: Collection[str]) -> list[str]:
    """The likely partner of a missing key is an unexpected one, and the other way round."""
    problems = []
    for number, key in enumerate(plan.missing):
        nearest = hint(key, plan.unexpected or rewriting.supplies) if number < MOST_HINTS else ""
        problems.append(f"missing: nothing in the checkpoint gives {key!r}{nearest}")
    for number, key in enumerate(plan.unexpected):
        supply = rewriting.supplies[key]
        origin = f", from {supply}" if supply.rules else ""
        nearest = hint(key, plan.missing or model_keys) if number < MOST_HINTS else ""
        problems.append(f"unexpected: the model has no {key!r}{origin}{nearest}")
    return problems
