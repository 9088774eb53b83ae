"""Runs a plan backwards: from a model's tensors to those of the checkpoint that it loads from."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.planning.transforms import (
    Assembled,
    Cast,
    Permuted,
    Source,
    Step,
    sources_of,
    steps_of,
    whole_patch,
)
from tilewright.checkpoint.values import Patch, Patchwork, Values, same_bits


def invert(
    loaded: Mapping[str, Step], live: Mapping[str, Values], dtypes: Mapping[str, torch.dtype]
) -> tuple[dict[str, Values], list[str]]:
    """New values for each stored key that reaches the model, and the problems that make them unusable.

    Whatever part of a tensor does not reach the model keeps its stored values, and rows that the model added make it
    larger. A stored key keeps its dtype, unless it has another in `dtypes`.
    """
    patches: defaultdict[Step, list[Patch]] = defaultdict(list)
    restored: dict[str, Values] = {}
    problems: list[str] = []
    loaded = _without_rounding(loaded, dtypes)
    for key, step in loaded.items():
        patches[step].append(whole_patch(_as_dtype(Source(key, live[key]), step.dtype)))
    # Every use of a step comes after it, so going backwards finds all its patches before it is undone.
    for step in reversed(steps_of(loaded.values())):
        result = _overlaid(step, patches.pop(step), problems)
        if isinstance(step, Source):
            restored[step.key] = result
        elif _loses_rows(step, result):
            return {}, [
                f"the model added rows to what the rules cut, joined or reshaped from {sources_of(step)[0].key!r}, so "
                "the original's layout has no place for them; resize before those rules, or save a checkpoint instead"
            ]
        else:
            for target, patch in step.undone(Source("", result)):
                patches[target].append(patch)
    return restored, problems


def _loses_rows(step: Step, result: Values) -> bool:
    if isinstance(step, Cast | Permuted) or (isinstance(step, Assembled) and step.only_appends):
        return False
    return result.shape != step.shape or (isinstance(step, Assembled) and step.adds_rows)


def _without_rounding(loaded: Mapping[str, Step], dtypes: Mapping[str, torch.dtype]) -> dict[str, Step]:
    """The same steps with no cast that loses bits, since parts that the model lacks pass through them and back."""
    new: dict[Step, Step] = {}
    for step in steps_of(loaded.values()):
        if isinstance(step, Source):
            new[step] = Source(step.key, _as_dtype(step, dtypes.get(step.key, step.dtype)))
            continue
        inputs = [new[each] for each in step.inputs]
        if isinstance(step, Assembled) and len({each.dtype for each in inputs}) > 1:
            wide = torch.complex128 if any(each.dtype.is_complex for each in inputs) else torch.float64
            inputs = [_as_dtype(each, wide) for each in inputs]
        new[step] = step.replayed(inputs) if inputs else step
    return {key: new[step] for key, step in loaded.items()}


def _as_dtype(step: Step, dtype: torch.dtype) -> Step:
    return step if step.dtype == dtype else Cast(step, dtype)


def _clashes(base: Step, patches: Sequence[Patch]) -> list[tuple[Patch, Patch, Box]]:
    """Enough overlapping pairs to show that all agree."""
    distinct: dict[Box, Patch] = {}
    clashes = [
        (first, patch, patch.placed)
        for patch in patches
        if patch.taken.volume and (first := distinct.setdefault(patch.placed, patch)) is not patch
    ]
    together = Patchwork(base.shape, base.dtype, list(distinct.values()))
    for box, patch in distinct.items():
        clashes += [(other, patch, shared) for other, shared in together.touching(box) if other.placed < box]
    return clashes


def _overlaid(base: Step, patches: Sequence[Patch], problems: list[str]) -> Values:
    """`base` with `patches` on it, grown as far as they reach."""
    shape = tuple(map(max, zip(base.shape, *(patch.placed.stop for patch in patches), strict=True)))
    clashes = _clashes(base, patches)
    if problem := _diverged(base, clashes):
        problems.append(problem)
    distinct = list({patch.placed: patch for patch in patches}.values())
    is_apart = all(first.placed == second.placed for first, second, _ in clashes)
    is_covered = is_apart and sum(patch.taken.volume for patch in distinct) == math.prod(shape)
    return Patchwork(shape, base.dtype, distinct if is_covered else [whole_patch(base), *distinct])


def _diverged(base: Step, clashes: Sequence[tuple[Patch, Patch, Box]]) -> str | None:
    for *pair, shared in clashes:
        if not same_bits(*(patch.source.read(shared.moved(patch.at, patch.taken.start)) for patch in pair)):
            return (
                f"{sources_of(base)[0].key!r} was copied to several keys of the model, whose values now differ; "
                "leave all but one out with skip=[...], or export the others under their own keys, by a rule "
                "`_ -> KEY` in place of the copy"
            )
    return None
