"""Keeps Ctrl-C from getting lost."""

from __future__ import annotations

import contextlib
import signal
import threading
import traceback
from collections.abc import Iterator
from types import FrameType

_RETRY_SECONDS = 0.05


@contextlib.contextmanager
def held_during_imports() -> Iterator[None]:
    """Ctrl-C waits for an import to end, since torch's can swallow it and let the run go on. A second does not wait."""
    is_ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, _on_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _stop_waiting()


def _on_interrupt(_: int, frame: FrameType | None) -> None:
    if _is_importing(frame) and signal.getsignal(signal.SIGALRM) is signal.SIG_DFL:
        signal.signal(signal.SIGALRM, _on_retry)
        signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS, _RETRY_SECONDS)
        return
    _stop_waiting()
    raise KeyboardInterrupt


def _on_retry(_: int, frame: FrameType | None) -> None:
    if not _is_importing(frame):
        _stop_waiting()
        raise KeyboardInterrupt


def _stop_waiting() -> None:
    if signal.getsignal(signal.SIGALRM) is _on_retry:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)


def _is_importing(frame: FrameType | None) -> bool:
    return any(each.f_code.co_filename == "<frozen importlib._bootstrap>" for each, _ in traceback.walk_stack(frame))
