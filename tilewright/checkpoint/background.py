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
from typing import NamedTuple

from tilewright.checkpoint import interrupts

_SECONDS_A_WAIT = 0.05


class _Running(NamedTuple):
    """The thread holds `busy` to its end. A `join` that Ctrl-C cuts short would take it for ended."""

    thread: threading.Thread
    busy: threading.Lock


_running: dict[str, _Running] = {}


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
    future, busy = _SaveFuture(), threading.Lock()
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
            busy.release()

    thread = threading.Thread(target=run, name="tilewright-save", daemon=False)
    with interrupts.held():
        busy.acquire()
        thread.start()
        _running[os.path.realpath(path)] = _Running(thread, busy)
    return future


def wait(path: Path | None = None) -> None:
    """For the save to `path`, or to any path."""
    for target in list(_running) if path is None else [os.path.realpath(path)]:
        # A future's callback runs in the saving thread itself, and may start the next save.
        while (running := _running.get(target)) and running.thread is not threading.current_thread():
            # A forked child has the record, but not the thread.
            if running.thread in threading.enumerate():
                with running.busy:
                    pass
            if _running.get(target) is running:
                _running.pop(target, None)
