"""Keeps tables out of state dicts, for a checkpoint that streams their rows and needs no second copy of them."""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from types import FrameType

_asked_by: ContextVar[FrameType | None] = ContextVar("tables_left_out", default=None)


def tables_left_out() -> contextlib.AbstractContextManager[None]:
    """Within this, `state_dict()` and `load_state_dict()` pass over tables."""
    return _asking(sys._getframe(1))


def are_tables_left_out() -> bool:
    """Only while the function that asked is running. Ctrl-C may have kept it from taking its request back."""
    asker = _asked_by.get()
    return asker is not None and any(frame is asker for frame, _ in traceback.walk_stack(sys._getframe()))


@contextlib.contextmanager
def _asking(frame: FrameType) -> Iterator[None]:
    token = _asked_by.set(frame)
    try:
        yield
    finally:
        _asked_by.reset(token)
