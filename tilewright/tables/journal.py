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


class Journal:
    # The thread in which autograd is adding to the gradient, and its mark.
    _accumulation: tuple[int, weakref.ref[Step]] | None

    def __init__(self) -> None:
        # Whether steps are left that no thread is working on.
        self.was_interrupted = False
        # The steps of the change that is under way, and how many are done.
        self._steps: tuple[Sequence[Step], int] = (), 0
        self._unlock()
        _journals.add(self)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Journal, ()

    def run(self, work: Callable[..., T], *arguments: Any) -> T:
        """Calls `work` on a whole table that no other thread is using."""
        if self._accumulation is not None:
            self.end_accumulation()
        with self._lock:
            while (accumulation := self._accumulation) is not None and accumulation[1]() is not None:
                time.sleep(_POLL_SECONDS)
            if self._steps[0]:
                self._finish()
            return work(*arguments)

    def commit(self, *steps: Step) -> None:
        """Call this within `run`. The steps themselves must not call `run`."""
        try:
            self._steps = steps, 0
            self._finish()
        except BaseException:
            # If this is interrupted too, the next `run` takes over.
            self.was_interrupted = self._steps[0] is steps
            self._finish()
            raise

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

    def _finish(self) -> None:
        steps, done = self._steps
        for number in range(done, len(steps)):
            outside_inference_mode(steps[number])
            self._steps = steps, number + 1
        self.was_interrupted, self._steps = False, ((), 0)

    def _unlock(self) -> None:
        self._lock = threading.RLock()
        self._accumulation = None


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
