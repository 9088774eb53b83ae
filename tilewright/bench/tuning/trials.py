"""Sees which choices a call consults, and runs it with a tile of the tuner's choosing."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch

from tilewright.bench.agreement import settled_results
from tilewright.cases.workload import Contender
from tilewright.kernels.tiling.choice import TUNABLE_CHOICES, TileChoice
from tilewright.kernels.tiling.space import Fields
from tilewright.kernels.tiling.tuned import Key, key_of
from tilewright.recipes.devices import nan_in_empty_tensors
from tilewright.runtime.targets import Target

Problem = tuple[Hashable, ...]


def consulted_by(contender: Contender, device: Target, *, tuned: bool = True) -> dict[Key, Problem]:
    """Each key, with the first problem that had it. Unless `tuned`, the call runs with default tiles."""
    seen: dict[Key, Problem] = {}

    def note(choice: TileChoice[Any], target: Target, *problem: Hashable) -> Any:
        if target == device:
            seen.setdefault(key_of(choice.name, problem), problem)
        return (choice.usual if tuned else choice.default)(target, *problem)

    with ExitStack() as stack:
        for choice in TUNABLE_CHOICES.values():
            stack.enter_context(choice.answering(functools.partial(note, choice)))
        contender.prepare()()
    return seen


class Trial:
    """What would happen if `fields` were stored for `key`. None stands for the default."""

    def __init__(self, device: Target, key: Key, fields: Fields | None) -> None:
        self._choice = choice = TUNABLE_CHOICES[key.choice]

        @functools.cache
        def answer(target: Target, *problem: Hashable) -> Any:
            if target != device or key_of(choice.name, problem) != key:
                return choice.usual(target, *problem)
            return choice.default(target, *problem)._replace(**fields or {})

        self._answer = answer

    def applied(self) -> AbstractContextManager[None]:
        return self._choice.answering(self._answer)

    def results(self, contender: Contender) -> list[torch.Tensor]:
        """From fresh state, so that cases which update in place can be compared."""
        with self.applied(), nan_in_empty_tensors():
            return settled_results(contender.prepare())
