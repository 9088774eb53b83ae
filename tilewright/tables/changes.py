"""Tells which keys may have changed since a save, at no cost to a usual lookup or step.

A training lookup notes its step beside each key, and a step mostly writes the rows of such lookups. So a scan of those
numbers finds nearly all. Whatever else writes a row must `note` its key, or `forget` the saves.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tilewright.tables.directory import COUNT, LAST_USED, Directory
from tilewright.tables.listing import Listing, Tier

_MOST_MARKS = 4
_FEW_KEYS = 1 << 16


@dataclass(eq=False)
class Mark:
    """The moment of a save, when the table had taken `steps` and held `length` keys.

    `receipts` are the checkpoint's own, and empty until it has committed.
    """

    steps: int
    length: int
    # Whether a lookup for the next step had already been made.
    is_within_step: bool
    receipts: dict[str, Any] = field(default_factory=dict)
    _noted: list[Tensor] = field(default_factory=list)
    _room: int = _FEW_KEYS

    def note(self, keys: Tensor) -> bool:
        """Returns whether the notes are still worth their memory."""
        self._noted.append(keys)
        self._room -= len(keys) + 1
        if self._room >= 0:
            return True
        self._noted = [distinct := self.noted()]
        self._room = max(len(distinct), _FEW_KEYS)
        return len(distinct) <= max(self.length, _FEW_KEYS)

    def noted(self) -> Tensor:
        """Ascending. Some may have lost their rows."""
        return torch.cat([torch.empty(0, dtype=torch.int64, device="cpu"), *self._noted]).unique()

    def listing(self, tiers: Sequence[Tier], noted: Tensor) -> Listing:
        """Of the keys that were used since, or are among the `noted`."""
        chosen = []
        for directory in (tier.directory for tier in tiers):
            is_chosen = directory.usage[:, LAST_USED] > self.steps
            is_chosen[directory.find(noted.to(is_chosen.device))] = True
            rows = is_chosen.nonzero().view(-1)
            chosen.append(rows[directory.usage[rows, COUNT] >= 0])
        return Listing.of(tiers, chosen)


class ChangeLog:
    """Call its methods within the journal's `run`."""

    def __init__(self) -> None:
        self.marks: dict[Hashable, Mark] = {}
        # The keys of a lookup that was counted in a later step than this need no note.
        self.latest_steps = -1
        # The indices of the latest gradient that such a lookup made. Keeping them keeps their address theirs.
        self._vouched: Tensor | None = None

    def add(self, place: Hashable, mark: Mark) -> None:
        self.latest_steps, self._vouched = mark.steps, None
        self.marks = dict([*self.marks.items(), (place, mark)][-_MOST_MARKS:])

    def vouch(self, indices: Tensor, counted_in: int) -> None:
        """For the gradient of a lookup that noted this step beside its keys."""
        if self.marks and counted_in > self.latest_steps:
            self._vouched = indices

    def note(self, keys: Tensor) -> None:
        if self.marks and len(keys):
            keys = keys.to("cpu", copy=True)
            self.marks = {place: mark for place, mark in self.marks.items() if mark.note(keys)}

    def note_gradient(self, directory: Directory, grad: Tensor) -> None:
        """Call this before any gradient is applied. One that has been added to, or replaced, has other indices."""
        if not self.marks:
            return
        if not grad.is_sparse:
            self.forget()
            return
        indices, vouched = grad._indices(), self._vouched
        if vouched is None or (indices.data_ptr(), indices.shape) != (vouched.data_ptr(), vouched.shape):
            usage = directory.usage[rows := indices[0]]
            self.note(directory.keys[rows[(usage[:, LAST_USED] <= self.latest_steps) & (usage[:, COUNT] >= 0)]])

    def forget(self) -> None:
        """Any row may have changed."""
        self.marks = {}
        self.latest_steps = -1
