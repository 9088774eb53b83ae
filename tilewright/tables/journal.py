"""Makes each change of a table happen whole, whatever other threads and signal handlers do.

A change first computes and allocates all that it needs, which harms nothing if it is cut short. It then commits a list
of steps, each of which may be repeated. Steps that an exception cuts short are finished before anything else happens.
"""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from tilewright.runtime.torch_private import queue_callback

T = TypeVar("T")
Step = Callable[[], object]

_POLL_SECONDS = 1e-4
_LOCK: Any = type(threading.RLock())


class _Change:
    """Steps that one or several journals must finish. Until it `is_committed`, not all of them may know of it."""

    def __init__(self, steps: Sequence[Step] = ()) -> None:
        self.steps, self.is_committed = tuple(steps), False
        # Whether steps are left that no thread is working on.
        self.was_interrupted = False
        self.lock = threading.RLock()

    def finish(self) -> None:
        with self.lock:
            # If a signal handler finishes the change meanwhile, the rest is repeated in order, which does no harm.
            steps = self.steps if self.is_committed else ()
            for number, step in enumerate(steps, 1):
                outside_inference_mode(step)
                self.steps = steps[number:]
            self.was_interrupted = False


class Journal:
    # The thread in which autograd is adding to the gradient, and its mark.
    _accumulation: tuple[int, weakref.ref[Step]] | None

    def __init__(self) -> None:
        self._change = _Change()
        self._unlock()
        _journals.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Journal, ()

    @property
    def was_interrupted(self) -> bool:
        return self._change.was_interrupted

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Calls `work` on a whole table that no other thread is using."""
        if self._accumulation is not None:
            self.end_accumulation()
        with self._lock:
            if self._accumulation is not None or self._change.steps:
                self._settle()
            return work(*arguments)

    def commit(self, *steps: Step) -> None:
        """Call this within `run`. The steps themselves must not call `run`."""
        commit_together([self], steps)

    def begin_accumulation(self) -> None:
        """Call this within `run`. Keeps other threads out while autograd adds to the weight's gradient.

        A lock would stay shut if the backward pass failed. This mark lives no longer than the pass that holds it.
        """

        def mark() -> None:
            pass

        queue_callback(mark)
        self._accumulation = threading.get_ident(), weakref.ref(mark)

    def end_accumulation(self) -> None:
        if (accumulation := self._accumulation) is not None and accumulation[0] == threading.get_ident():
            self._accumulation = None

    def _settle(self) -> None:
        while (accumulation := self._accumulation) is not None and accumulation[1]() is not None:
            time.sleep(_POLL_SECONDS)
        if self._change.steps:
            self._change.finish()

    def _unlock(self) -> None:
        self._lock, self._change.lock = threading.RLock(), threading.RLock()
        self._accumulation = None


def run_together(journals: Sequence[Journal], work: Callable[..., T], *arguments: Any) -> T:
    """`run` for several tables at once. All threads lock them in one order."""
    for journal in journals:
        if journal._accumulation is not None:
            journal.end_accumulation()
    held: list[Any] = []
    # Both loops run in C, where no signal handler comes between taking a lock and noting it.
    releases = map(_LOCK.release, held)
    try:
        try:
            held.extend(filter(_LOCK.acquire, sorted([journal._lock for journal in journals], key=id)))
            for journal in journals:
                if journal._accumulation is not None or journal._change.steps:
                    journal._settle()
            return work(*arguments)
        finally:
            any(releases)
    finally:
        any(releases)


def commit_together(journals: Sequence[Journal], steps: Sequence[Step]) -> None:
    """One change of several tables. Call this within `run_together`."""
    change = _Change(steps)
    try:
        for journal in journals:
            journal._change = change
        change.is_committed = True
        change.finish()
    except BaseException:
        # If this is interrupted too, the next `run` takes over.
        change.was_interrupted = change.is_committed
        if not change.is_committed:
            change.steps = ()
        change.finish()
        raise


def outside_inference_mode(work: Callable[..., T], *arguments: Any) -> T:
    """A tensor that is made in inference mode could never be trained, nor written to later."""
    if not torch.is_inference_mode_enabled():
        return work(*arguments)
    with torch.inference_mode(False):
        return work(*arguments)


_journals: weakref.WeakSet[Journal] = weakref.WeakSet()


def _unlock_all() -> None:
    """The threads that held locks do not exist in a forked process."""
    for journal in _journals:
        journal._unlock()


os.register_at_fork(after_in_child=_unlock_all)
