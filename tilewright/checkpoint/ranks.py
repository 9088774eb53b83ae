"""The processes that save or load together, and how they agree that one of them failed."""

from __future__ import annotations

import contextlib
import dataclasses
import pickle
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from tilewright.checkpoint import interrupts
from tilewright.checkpoint.errors import CheckpointError
from tilewright.tables.sharded.collectives import has_process_group, sending_device

T = TypeVar("T")

_side_channels: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


class _Failure(NamedTuple):
    message: str
    problems: list[str]
    is_interrupt: bool

    @classmethod
    def of(cls, error: BaseException) -> _Failure:
        if isinstance(error, CheckpointError):
            return cls(str(error), error.problems, False)
        return cls(f"{type(error).__name__}: {error}", [], isinstance(error, KeyboardInterrupt))


@dataclass(frozen=True)
class Ranks:
    """This is number `index` of `count`. The default stands alone, even inside a process group.

    Messages go through `group`, by way of `gpu` if it carries nothing else, or through `side_channel` if there is one.
    """

    index: int = 0
    count: int = 1
    group: Any = None
    gpu: int | None = None
    side_channel: Any = None

    @classmethod
    def of(cls, group: Any = None, devices: Iterable[torch.device] = ()) -> Ranks:
        """The members of `group`, or of the default process group if there is one. `devices` are this rank's."""
        if not has_process_group():
            return cls()
        if (index := dist.get_rank(group)) < 0:
            raise CheckpointError("This rank is not a member of the checkpoint's process group")
        return cls(index, dist.get_world_size(group), group, _gpu_for_messages(group or dist.group.WORLD, devices))

    def aside(self) -> Ranks:
        """The same ranks on a channel of their own, whose messages cannot mix with the collectives of training."""
        if self.count == 1:
            return self
        group: Any = self.group or dist.group.WORLD
        if group not in _side_channels:
            # `new_group` names groups by counting them, so ranks outside this one would fall out of step.
            store = dist.PrefixStore("tilewright-checkpoint", group.get_group_store())
            _side_channels[group] = dist.ProcessGroupGloo(store, self.index, self.count)
        return dataclasses.replace(self, side_channel=_side_channels[group])

    def gather(self, step: Callable[[], T], interruptible: bool = True) -> list[T]:
        """Every rank runs `step` and gets all the results. If it fails on one, or Ctrl-C ends it, all raise.

        Several of these in a row belong in `interrupts.held()`, so that no rank leaves between two.
        """
        with interrupts.held():
            result, error = None, None
            try:
                result = interrupts.interruptibly(step) if interruptible else step()
            except BaseException as caught:
                if self.count == 1:
                    raise
                error = caught
            try:
                outcomes = self._exchange((result, None if error is None else _Failure.of(error)))
            finally:
                # Even if the exchange failed, since the same Ctrl-C may have ended the other ranks.
                if error is not None and not isinstance(error, Exception):
                    raise error
            if failures := {index: failure for index, (_, failure) in enumerate(outcomes) if failure}:
                if stopped := [index for index, failure in failures.items() if failure.is_interrupt]:
                    raise KeyboardInterrupt(f"Rank {stopped[0]} was interrupted")
                index = self.index if error else min(failures)
                raise CheckpointError(
                    f"On rank {index}: {failures[index].message}", failures[index].problems
                ) from error
            return [result for result, _ in outcomes]

    def agree(self, step: Callable[[], T], interruptible: bool = True) -> T:
        """Like `gather`, but each rank keeps its own result."""
        own: list[T] = []
        self.gather(lambda: own.append(step()), interruptible)
        return own[0]

    def _exchange(self, message: Any) -> list[Any]:
        messages = [message] * self.count
        if self.side_channel is not None:
            return _exchange_aside(self.side_channel, message)
        if self.count > 1:
            with contextlib.nullcontext() if self.gpu is None else torch.cuda.device(self.gpu):
                dist.all_gather_object(messages, message, group=self.group)
        return messages


def _gpu_for_messages(group: Any, devices: Iterable[torch.device]) -> int | None:
    """NCCL sends objects from the current GPU, which is the first on every rank until a program sets it."""
    device = sending_device(group, torch.device("cpu"))
    if device.type != "cuda":
        return None
    if device.index is not None:
        return device.index
    in_use = (each.index for each in devices if each.type == "cuda" and each.index is not None)
    return torch.cuda.current_device() or next(in_use, 0)


def _exchange_aside(channel: Any, message: Any) -> list[Any]:
    """`all_gather_object` for a backend that is no registered group."""

    def all_gather(own: torch.Tensor) -> list[torch.Tensor]:
        received = [torch.empty_like(own) for _ in range(channel.size())]
        channel.allgather([received], [own]).wait()
        return received

    data = pickle.dumps(message)
    sizes = [int(size) for size in all_gather(torch.tensor([len(data)], device="cpu"))]
    padded = all_gather(torch.frombuffer(bytearray(data.ljust(max(sizes))), dtype=torch.uint8))
    return [pickle.loads(each.numpy().data[:size]) for each, size in zip(padded, sizes, strict=True)]
