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


def may_be_recomputed() -> bool:
    """A reentrant checkpoint runs inside an autograd function, and the other kind under saved-tensor hooks."""
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return in_function or torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


class RecentLookups:
    """Those since the last optimizer step. A later one may have admitted a key that an earlier one read as zeros."""

    def __init__(self) -> None:
        self._entries: deque[_Entry] = deque(maxlen=_MOST_REMEMBERED)
        self._has_forgotten = False

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return RecentLookups, ()

    def remember(self, keys: Tensor, found: Found) -> None:
        """Until some key goes without a row, searching again gives the same answer."""
        if (found.has_unknown or self._entries) and may_be_recomputed():
            self._has_forgotten |= len(self._entries) == _MOST_REMEMBERED
            self._entries.append(_Entry(torch.autograd._get_sequence_nr(), keys, found))

    def clear(self) -> None:
        self._entries.clear()
        self._has_forgotten = False

    def recall(self, keys: Tensor) -> Found | None:
        """Of the lookups of these keys, the one in the region that is being recomputed.

        The node that is running tells the region. A reentrant checkpoint's node was made before all its lookups, and
        otherwise the node is one of the region's last.
        """
        node = torch._C._current_autograd_node()
        remembered = list(self._entries)
        entries = remembered[::-1]
        if node is not None and node.name() == "CheckpointFunctionBackward":
            entries = [entry for entry in remembered if entry.next_node > node._sequence_nr()]
        elif node is not None:
            entries = [entry for entry in entries if entry.next_node <= node._sequence_nr()]
        found = next((entry.found for entry in entries if torch.equal(entry.keys, keys)), None)
        if found is None and self._has_forgotten:
            raise RuntimeError(
                f"A hash table can repeat only its last {_MOST_REMEMBERED} checkpointed lookups since the optimizer's "
                "step. Look the keys up outside the checkpointed function, or several batches at once"
            )
        return found
