"""Settings that change which kernels a call launches. What was recorded under other settings must not be replayed."""

from __future__ import annotations

import os

epoch = 0


def note_change() -> None:
    global epoch
    epoch += 1


# A forked child launches on one thread.
os.register_at_fork(after_in_child=note_change)
