"""Counts keys that have no row yet."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from tilewright.ops.hashing import bloom_add_
from tilewright.tables.directory import COUNT, LAST_USED, UNKNOWN_ROW, Directory
from tilewright.tables.journal import Step

_FIRST_CAPACITY = 256


class Admission:
    """Admits every key at once."""

    def __init__(self, min_count: int) -> None:
        self.min_count = min_count

    def count(self, keys: Tensor, occurrences: Tensor, step: int) -> tuple[Tensor, list[Step]]:
        """How often each of these distinct keys has now been seen. Those that reach `min_count` get rows.

        The steps must be committed together with those rows.
        """
        return occurrences, []

    def forget(self, last_used: int) -> None:
        """Drop what is known of keys that were not seen after this step."""

    def discard(self, keys: Tensor) -> None:
        """These keys got rows some other way."""

    def copied_to(self, device: torch.device) -> Self:
        return self

    def state(self) -> dict[str, Tensor]:
        return {}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """Call this only on a new object. `state` may come from another kind of admission."""


class ExactCounts(Admission):
    def __init__(self, min_count: int, device: torch.device) -> None:
        super().__init__(min_count)
        self._directory = Directory.empty(_FIRST_CAPACITY, device)

    def count(self, keys: Tensor, occurrences: Tensor, step: int) -> tuple[Tensor, list[Step]]:
        rows = self._directory.touch(keys, occurrences, step)
        is_new = rows == UNKNOWN_ROW
        totals = torch.where(is_new, occurrences, self._directory.usage[rows, COUNT])
        is_admitted = totals >= self.min_count
        waiting, admitted = is_new & ~is_admitted, rows[is_admitted & ~is_new]
        return totals, [self._addition(keys[waiting], totals[waiting], step), lambda: self._stop_counting(admitted)]

    def forget(self, last_used: int) -> None:
        rows = self._directory.rows_in_use()
        self._directory = self._directory.without(rows[self._directory.usage[rows, LAST_USED] <= last_used])

    def discard(self, keys: Tensor) -> None:
        rows = self._directory.find(keys)
        self._stop_counting(rows[rows != UNKNOWN_ROW])

    def copied_to(self, device: torch.device) -> Self:
        other = copy.copy(self)
        other._directory = self._directory.copied_to(device)
        return other

    def state(self) -> dict[str, Tensor]:
        rows = self._directory.rows_by_key()
        rows = rows[self._directory.usage[rows, COUNT] > 0]
        counts, last_used = self._directory.usage[rows].t().contiguous()
        keys = self._directory.keys[rows]
        return {"waiting_keys": keys, "waiting_counts": counts.clone(), "waiting_last_used": last_used.clone()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        if "waiting_keys" in state:
            self._addition(state["waiting_keys"], state["waiting_counts"], state["waiting_last_used"])()

    def _stop_counting(self, rows: Tensor) -> None:
        """Removing rows costs a pass over all of them, so it waits until they are needed."""
        self._directory.usage[rows, COUNT] = 0

    def _addition(self, keys: Tensor, counts: Tensor, last_used: Tensor | int) -> Step:
        directory = self._directory
        if directory.capacity_for(len(keys)) > directory.capacity:
            directory = directory.without((directory.usage[:, COUNT] == 0).nonzero().view(-1))
            # Half stays free, so that the next such pass is far off.
            directory = directory.grown(2 * (len(directory) + len(keys)))
        directory, rows = directory.reserve(len(keys))

        def add() -> None:
            directory.enter(keys, rows, counts, last_used)
            self._directory = directory

        return add


class BloomCounts(Admission):
    """Takes fixed memory. It may admit a key early, and never late. It forgets nothing."""

    def __init__(self, min_count: int, size: int, hashes: int, device: torch.device) -> None:
        super().__init__(min_count)
        self._counters = torch.zeros(size, dtype=torch.int32, device=device)
        self._hashes = hashes

    def count(self, keys: Tensor, occurrences: Tensor, step: int) -> tuple[Tensor, list[Step]]:
        # More than `min_count` tells nothing, and could in time overflow a counter.
        estimates = bloom_add_(self._counters, keys, occurrences.clamp(max=self.min_count), self._hashes)
        return torch.maximum(estimates.clamp(max=self.min_count), occurrences), []

    def copied_to(self, device: torch.device) -> Self:
        other = copy.copy(self)
        other._counters = self._counters.to(device, copy=True)
        return other

    def state(self) -> dict[str, Tensor]:
        return {"bloom_counters": self._counters.clone(), "bloom_hashes": torch.tensor(self._hashes)}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        """A saved filter keeps its size and number of hashes, without which its counters mean nothing."""
        if "bloom_counters" in state:
            self._counters, self._hashes = state["bloom_counters"].clone(), int(state["bloom_hashes"])
        elif "waiting_keys" in state:
            self.count(state["waiting_keys"], state["waiting_counts"], 0)


def new_admission(min_count: int, bloom: tuple[int, int] | None, device: torch.device) -> Admission:
    """`bloom` is the size of a filter and its number of hashes, or None to count exactly."""
    if min_count <= 1:
        return Admission(min_count)
    return ExactCounts(min_count, device) if bloom is None else BloomCounts(min_count, *bloom, device)
