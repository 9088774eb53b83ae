"""A compiled lookup takes no lock. Tells when one may be running, so that a change must be made on a copy."""

from __future__ import annotations

import threading

_has_traced = False


def note_tracing() -> bool:
    """The note is for all tables, since Dynamo runs one graph on any table of the same shape."""
    global _has_traced
    _has_traced = True
    return True


# Dynamo then calls it while it traces. This is `torch.compiler.assume_constant_result`, without its slow import.
note_tracing._dynamo_marked_constant = True  # type: ignore[attr-defined]


def may_be_running() -> bool:
    return _has_traced and threading.active_count() > 1
