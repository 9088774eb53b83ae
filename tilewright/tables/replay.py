"""Activation checkpointing repeats a lookup during the backward pass. The repeat must see what the first one saw."""

from __future__ import annotations

from collections import deque
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.runtime.torch_private import (
    current_graph_task_id,
    current_node,
    is_forward_grad_enabled,
    next_node_number,
    node_number,
    saved_tensors_hooks,
)
from tilewright.tables.directory import UNKNOWN_ROW

_MOST_REMEMBERED = 256


class Found(NamedTuple):
    """The row of each key, and whether any key may have had none."""

    rows: Tensor
    has_unknown: bool


class _Entry(NamedTuple):
    """`next_node` is the number that autograd was to give its next node, which places the lookup among them."""

    next_node: int
    in_function: bool
    keys: Tensor
    found: Found


def is_recomputing() -> bool:
    return current_graph_task_id() != -1


def _is_in_function() -> bool:
    """Inside the forward pass of an autograd function, where a reentrant checkpoint first runs its region."""
    return not is_forward_grad_enabled() and not torch.is_inference_mode_enabled()


def _is_under_hooks() -> bool:
    """Under saved-tensor hooks, where the other kind of checkpoint runs its region both times."""
    return saved_tensors_hooks(True) is not None


class RecentLookups:
    """Those since the last optimizer step. A later one may have admitted a key that an earlier one read as zeros."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque(maxlen=_MOST_REMEMBERED)
        self._has_forgotten = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RecentLookups, ()

    def remember(self, keys: Tensor, found: Found) -> None:
        """Until some key goes without a row, searching again gives the same answer."""
        if (found.has_unknown or self._entries) and (_is_in_function() or _is_under_hooks()):
            self._has_forgotten |= len(self._entries) == _MOST_REMEMBERED
            self._entries.append(_Entry(next_node_number(), _is_in_function(), keys, found))

    def renumber(self, keys: Tensor, rows: Tensor) -> None:
        """These keys may have moved between tiers, and now have `rows`. One that had no row still reads none."""
        for number, entry in enumerate(list(self._entries)):
            if torch.equal(entry.keys, keys):
                moved = torch.where(entry.found.rows == UNKNOWN_ROW, UNKNOWN_ROW, rows)
                self._entries[number] = entry._replace(found=entry.found._replace(rows=moved))

    def clear(self) -> None:
        self._entries.clear()
        self._has_forgotten = False

    def recall(self, keys: Tensor) -> Found | None:
        """Of the lookups of these keys, the one in the region that is being recomputed."""
        found = next((entry.found for entry in self._nearest_first() if torch.equal(entry.keys, keys)), None)
        if found is None and self._has_forgotten:
            raise RuntimeError(
                f"A hash table can repeat only its last {_MOST_REMEMBERED} checkpointed lookups since the optimizer's "
                "step. Look the keys up outside the checkpointed function, or several batches at once"
            )
        return found

    def _nearest_first(self) -> list[_Entry]:
        """A region under hooks is recomputed by one of its last nodes, and a reentrant one by the node before it."""
        entries, node = list(self._entries), current_node()
        if node is None:
            return entries[::-1]
        running = node_number(node)
        earlier = [entry for entry in reversed(entries) if entry.next_node <= running]
        later = [entry for entry in entries if entry.next_node > running and entry.in_function]
        alike = [entry for entry in earlier if entry.in_function == _is_in_function()] if _is_under_hooks() else []
        # A checkpoint inside a reentrant one is recomputed by nodes that came after all first passes.
        return alike + later + [entry for entry in earlier if entry.in_function]
