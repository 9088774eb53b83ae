"""Saves that go on while training does. One runs at a time, so that ranks meet in the same order."""

from __future__ import annotations

import concurrent.futures
import logging
import math
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

from tilewright.checkpoint import interrupts

_SECONDS_A_WAIT = 0.01

# The path that each thread saves to. A thread takes itself out as it ends.
_running: dict[threading.Thread, str] = {}
os.register_at_fork(after_in_child=_running.clear)


class _SaveFuture(Future[None]):
    """Ctrl-C within a plain future's methods can leave its lock taken, and the saving thread waiting for good."""

    def done(self) -> bool:
        with interrupts.held():
            return super().done()

    def result(self, timeout: float | None = None) -> None:
        self._wait(timeout)
        with interrupts.held():
            return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._wait(timeout)
        with interrupts.held():
            return super().exception(0)

    def _wait(self, timeout: float | None) -> None:
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not self.done() and (left := deadline - time.monotonic()) > 0:
            with interrupts.held():
                concurrent.futures.wait([self], min(left, _SECONDS_A_WAIT))


def start(path: Path, save: Callable[[], None]) -> Future[None]:
    """The thread is no daemon, so Python waits for it before exiting."""
    future = _SaveFuture()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            save()
        except BaseException as error:
            # Nobody may ever ask the future.
            logging.getLogger("tilewright").error("The background save to %s failed: %s", path, error)
            future.set_exception(error)
        else:
            future.set_result(None)
        finally:
            _running.pop(thread, None)

    thread = threading.Thread(target=run, name="tilewright-save", daemon=False)
    with interrupts.held():
        try:
            _running[thread] = os.path.realpath(path)
            thread.start()
        except BaseException:
            if thread.ident is None:
                _running.pop(thread, None)
            raise
    return future


def wait(path: Path | None = None) -> None:
    """For the save to `path`, or to any path. This polls: a `join` that Ctrl-C cuts short marks its thread as ended."""
    target = None if path is None else os.path.realpath(path)
    # A future's callback runs in the saving thread itself, and may start the next save.
    current = threading.current_thread()
    while any(thread is not current and target in (None, each) for thread, each in _running.copy().items()):
        time.sleep(_SECONDS_A_WAIT)
