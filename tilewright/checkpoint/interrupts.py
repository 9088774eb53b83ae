"""Decides where Ctrl-C may strike, and any other signal whose handler may raise.

Python runs a handler in the main thread, between any two instructions. That can leave a lock taken, a model half
written, or one rank a collective behind the others.
"""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import TypeVar

T = TypeVar("T")

_SIGNALS = sorted(signal.valid_signals())


class _Gate:
    """Stands in for the program's signal handlers."""

    def __init__(self) -> None:
        self.handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
        self.is_open = True
        self.raised: BaseException | None = None
        self._waiting: list[int] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # A second Ctrl-C gets through, so that the user is never stuck.
        if self.is_open or (number == signal.SIGINT and number in self._waiting):
            self._handle(number, frame)
        elif number not in self._waiting:
            self._waiting.append(number)

    def open(self) -> None:
        self.is_open = True
        while self._waiting:
            self._handle(self._waiting.pop(0), None)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        if number in self._waiting:
            self._waiting.remove(number)
        try:
            self.handlers[number](number, frame)
        except BaseException as error:
            self.raised = error
            raise


class _Current(threading.local):
    gate: _Gate | None = None


_current = _Current()


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Signals wait until this block ends, or until it runs a step `interruptibly`."""
    if threading.current_thread() is not threading.main_thread() or (_current.gate and not _current.gate.is_open):
        yield
        return
    outer, gate = _current.gate, _Gate()
    gate.handlers = {number: handler for number in _SIGNALS if callable(handler := signal.getsignal(number))}
    try:
        for number in gate.handlers:
            signal.signal(number, gate)
        gate.is_open, _current.gate = False, gate
        yield
    finally:
        try:
            _current.gate = outer
            for number, handler in gate.handlers.items():
                if signal.getsignal(number) is gate:
                    signal.signal(number, handler)
        finally:
            gate.open()


def interruptibly(step: Callable[[], T]) -> T:
    """Within `held`, runs `step` with signals striking as usual, beginning with those that waited."""
    gate = _current.gate
    if gate is None or gate.is_open:
        return step()
    gate.raised = None
    try:
        gate.open()
        return step()
    finally:
        gate.is_open = False
        # Python drops what is raised in a finalizer, and native code may turn it into another error.
        if gate.raised is not None and not isinstance(gate.raised, Exception):
            raise gate.raised
