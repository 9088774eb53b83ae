"""The processes that save or load together, and how they agree that one of them failed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch.distributed as dist

from tilewright.checkpoint.errors import CheckpointError
from tilewright.tables.collectives import has_process_group

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This is number `index` of `count`. The default stands alone, even inside a process group."""

    index: int = 0
    count: int = 1
    group: Any = None

    @classmethod
    def of(cls, group: Any = None) -> Ranks:
        """The members of `group`, or of the default process group if there is one."""
        if not has_process_group():
            return cls()
        if (index := dist.get_rank(group)) < 0:
            raise CheckpointError("This rank is not a member of the checkpoint's process group")
        return cls(index, dist.get_world_size(group), group)

    def gather(self, step: Callable[[], T]) -> list[T]:
        """Every rank runs `step` and gets all the results. If it fails on one, all raise."""
        if self.count == 1:
            return [step()]
        result, error, failure = None, None, None
        try:
            result = step()
        except Exception as caught:
            error = caught
            known = isinstance(caught, CheckpointError)
            failure = (str(caught) if known else f"{type(caught).__name__}: {caught}", getattr(caught, "problems", []))
        outcomes: list[Any] = [None] * self.count
        dist.all_gather_object(outcomes, (result, failure), group=self.group)
        if failed := [index for index, (_, failure) in enumerate(outcomes) if failure]:
            index = self.index if error else failed[0]
            message, problems = outcomes[index][1]
            raise CheckpointError(f"On rank {index}: {message}", problems) from error
        return [result for result, _ in outcomes]

    def agree(self, step: Callable[[], T]) -> T:
        """Like `gather`, but each rank keeps its own result."""
        own: list[T] = []
        self.gather(lambda: own.append(step()))
        return own[0]
