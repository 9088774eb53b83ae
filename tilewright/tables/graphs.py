"""A compiled lookup takes no lock. Tells when one may be running, so that a change must be made on a copy."""

from __future__ import annotations

import threading

from tilewright.runtime.torch_private import assume_constant_result

_has_traced = False


@assume_constant_result
def note_tracing() -> bool:
    """The note is for all tables, since Dynamo runs one graph on any table of the same shape.

    Dynamo calls this while it traces.
    """
    global _has_traced
    _has_traced = True
    return True


def may_be_running() -> bool:
    return _has_traced and threading.active_count() > 1
