"""Activation checkpointing repeats a lookup during the backward pass. The repeat must see what the first one saw."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_REMEMBERED = 256


class Found(NamedTuple):
    """The row of each key, and whether any key may have had none."""

    rows: Tensor
    has_unknown: bool


class _Entry(NamedTuple):
    next_node: int
    keys: Tensor
    found: Found


def is_recomputing() -> bool:
    return torch._C._current_graph_task_id() != -1


class RecentLookups:
    """Those since the last optimizer step. A later one may have admitted a key that an earlier one read as zeros."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque(maxlen=_MOST_REMEMBERED)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RecentLookups, ()

    def remember(self, keys: Tensor, found: Found) -> None:
        """Until some key goes without a row, searching again gives the same answer."""
        if found.has_unknown or self._entries:
            self._entries.append(_Entry(torch.autograd._get_sequence_nr(), keys, found))

    def clear(self) -> None:
        self._entries.clear()

    def recall(self, keys: Tensor) -> Found | None:
        """Of the lookups of these keys, the one in the region that is being recomputed.

        The node that is running tells the region. A reentrant checkpoint's node was made before all its lookups, and
        otherwise the node is one of the region's last.
        """
        node = torch._C._current_autograd_node()
        entries = list(reversed(self._entries))
        if node is not None and node.name() == "CheckpointFunctionBackward":
            entries = [entry for entry in self._entries if entry.next_node > node._sequence_nr()]
        elif node is not None:
            entries = [entry for entry in entries if entry.next_node <= node._sequence_nr()]
        return next((entry.found for entry in entries if torch.equal(entry.keys, keys)), None)
