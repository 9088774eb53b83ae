"""Keeps Ctrl-C from getting lost."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator

INTERRUPTED = 130
_RETRY_SECONDS = 0.1


@contextlib.contextmanager
def insisting() -> Iterator[None]:
    """Ctrl-C is raised again until the block ends. Torch's import can swallow it, or turn it into another error."""
    is_ours = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not is_ours or threading.current_thread() is not threading.main_thread():
        yield
        return
    on_alarm = signal.getsignal(signal.SIGALRM)
    signal.signal(signal.SIGINT, _interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if signal.getsignal(signal.SIGALRM) is _interrupt_again:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, on_alarm)
            raise SystemExit(INTERRUPTED)


def _interrupt(*_: object) -> None:
    signal.signal(signal.SIGALRM, _interrupt_again)
    signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS, _RETRY_SECONDS)
    raise KeyboardInterrupt


def _interrupt_again(*_: object) -> None:
    # While an exception is being handled, this may be the cleanup after the first, which must finish.
    if sys.exception() is None:
        raise KeyboardInterrupt
