"""Tells a sparse convolution's pointwise weight from spconv's, which has the same key and shape.

Spconv reads a weight of [Cout, 1, 1, 1, Cin] as [Cin, Cout]. Our layers store a mark beside theirs. It follows its
weight, so rules never see it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

import torch

from tilewright.checkpoint.contents import Entry
from tilewright.checkpoint.planning.rewriting import Rewriting, Supply
from tilewright.checkpoint.planning.transforms import Permuted, Source, Step, sources_of, steps_of
from tilewright.checkpoint.selection import Selection
from tilewright.checkpoint.values import Held, Values
from tilewright.common.state_names import ROW_MAJOR


def marks_among(keys: Collection[str]) -> dict[str, str]:
    """The key of each mark, with that of its weight."""
    marks = (key for key in keys if key.rpartition(".")[2] == ROW_MAJOR)
    return {mark: mark.removesuffix(ROW_MAJOR) + "weight" for mark in marks}


def unmarked_weights(weights: Mapping[str, Entry]) -> list[str]:
    """The keys in another program's file that spconv could have written in its own order."""
    shapes = {key: entry.shape for key, entry in weights.items() if isinstance(entry, Values)}
    return [key for key, shape in shapes.items() if _is_pointwise(shape) and _mark_of(key) not in weights]


def is_ambiguous(step: Step, ambiguous: Collection[str]) -> bool:
    """Whether it comes from one of these stored weights, and no rule says how to read that."""
    return not is_reordered(step) and any(source.key in ambiguous for source in sources_of(step))


def is_reordered(step: Step) -> bool:
    return any(isinstance(each, Permuted) for each in steps_of([step]))


def supply_marks(
    rewriting: Rewriting,
    marks: Mapping[str, str],
    stored: Collection[str],
    ambiguous: Collection[str],
    selection: Selection,
) -> None:
    """Gives the model's `marks` a source wherever their weights have one, and reports the weights that are in doubt."""
    for mark, weight in marks.items():
        is_vouched_for = rewriting.left_alone.pop(mark, None) is not None
        if weight in rewriting.left_alone:
            rewriting.left_alone[mark] = rewriting.left_alone[weight]
            continue
        supply = rewriting.supplies.get(weight)
        if supply is None and weight in selection:
            continue
        origin = weight
        if supply is not None and isinstance(supply.value, Step) and weight in selection:
            origin = supply.stored_keys[0]
            if is_ambiguous(supply.value, ambiguous) and not is_vouched_for:
                rewriting.problems.append(
                    f"{weight!r} is pointwise, and nothing tells in which order {supply} is stored. If spconv wrote "
                    f"it, add the rule `{weight} -> {weight}, column_major`. If Tilewright did, add `_ -> {mark}`"
                )
            elif _mark_of(origin) in stored and any(rule.options.column_major for rule in supply.rules):
                rewriting.problems.append(f"{origin!r} is marked as Tilewright's own, so column_major would garble it")
        rewriting.supplies[mark] = Supply(Source(_mark_of(origin), Held(torch.tensor(1, device="cpu"))))


def _mark_of(weight: str) -> str:
    return f"{weight}{ROW_MAJOR.removeprefix('weight')}"


def _is_pointwise(shape: tuple[int, ...]) -> bool:
    return len(shape) in (4, 5) and set(shape[1:-1]) == {1} and min(shape[0], shape[-1]) > 1
