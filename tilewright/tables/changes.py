"""Tells which keys may have changed since a save, at no cost to a usual lookup or step.

A training lookup notes its step beside each key, and a step writes only the rows of such lookups. So a scan of those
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
        self._is_trusted = True

    def add(self, place: Hashable, mark: Mark, directory: Directory, grad: Tensor | None) -> None:
        """`grad` is the weight's. It may yet be applied, even if it has been before."""
        if self._is_trusted:
            self.latest_steps = mark.steps
            self.marks = dict([*self.marks.items(), (place, mark)][-_MOST_MARKS:])
            if grad is not None:
                self.note_gradient(directory, grad)

    def note(self, keys: Tensor) -> None:
        if self.marks and len(keys):
            keys = keys.to("cpu", copy=True)
            self.marks = {place: mark for place, mark in self.marks.items() if mark.note(keys)}

    def note_gradient(self, directory: Directory, grad: Tensor) -> None:
        """For one that may name rows which no lookup has counted since the latest save."""
        if not grad.is_sparse:
            self.forget()
        elif self.marks:
            rows = grad._indices()[0]
            usage = directory.usage[rows]
            self.note(directory.keys[rows[(usage[:, LAST_USED] <= self.latest_steps) & (usage[:, COUNT] >= 0)]])

    def forget(self) -> None:
        """Any row may have changed."""
        self.marks = {}
        self.latest_steps = -1

    def distrust(self) -> None:
        """For good, since gradients reach this table by other ways than its lookups."""
        self._is_trusted = False
        self.forget()
