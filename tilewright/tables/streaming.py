"""Keeps tables out of state dicts, for a checkpoint that streams their rows and needs no second copy of them."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")

_left_out = ContextVar("tables_left_out", default=False)


def without_tables(work: Callable[[], T]) -> T:
    """Calls `work`, in which `state_dict()` and `load_state_dict()` pass over tables."""
    # A context of its own leaves nothing to take back, which Ctrl-C could prevent.
    context = copy_context()
    context.run(_left_out.set, True)
    return context.run(work)


def are_tables_left_out() -> bool:
    return _left_out.get()
