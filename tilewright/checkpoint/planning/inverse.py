"""Runs a plan backwards: from a model's tensors to those of the checkpoint that it loads from."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilewright.checkpoint.boxes import Box
from tilewright.checkpoint.planning.plan import Deferred
from tilewright.checkpoint.planning.transforms import Source, Step, sources_of, steps_of, whole_patch
from tilewright.checkpoint.values import Patch, Patchwork, Values, same_bits


def invert(loaded: Mapping[str, Step], live: Mapping[str, Values]) -> tuple[dict[Values, Values], list[Deferred]]:
    """New values for each stored tensor that reaches the model, and tests that its copies there still agree.

    Whatever part of a tensor does not reach the model keeps its stored values.
    """
    patches: defaultdict[Values, list[Patch]] = defaultdict(list)
    deferred: list[Deferred] = []
    for key, step in loaded.items():
        patches[step].append(whole_patch(live[key]))
    names: dict[Values, Step] = {}
    # Every use of a step comes after it, so going backwards finds all its patches before it is undone.
    for step in reversed(steps_of(loaded.values())):
        if isinstance(step, Source):
            patches[step.stored] += patches.pop(step)
            names[step.stored] = step
        else:
            for target, patch in step.undone(Source("", _overlaid(step, patches.pop(step), deferred))):
                patches[target].append(patch)
    return {stored: _overlaid(step, patches[stored], deferred) for stored, step in names.items()}, deferred


def _overlaid(base: Step, patches: Sequence[Patch], deferred: list[Deferred]) -> Values:
    clashes = [
        (first, second, shared)
        for first, second in itertools.combinations(patches, 2)
        if (shared := first.placed.overlap(second.placed))
    ]
    if clashes:
        deferred.append(lambda: _diverged(base, clashes))
    is_covered = not clashes and sum(patch.taken.volume for patch in patches) == math.prod(base.shape)
    return Patchwork(base.shape, base.dtype, patches if is_covered else [whole_patch(base), *patches])


def _diverged(base: Step, clashes: Sequence[tuple[Patch, Patch, Box]]) -> str | None:
    for *pair, shared in clashes:
        if not same_bits(*(patch.source.read(shared.moved(patch.at, patch.taken.start)) for patch in pair)):
            return (
                f"{sources_of(base)[0].key!r} was copied to several keys of the model, whose values now differ; "
                "leave all but one out with skip=[...]"
            )
    return None
