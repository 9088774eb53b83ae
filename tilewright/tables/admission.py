"""Counts keys that have no row yet."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tilewright.kernels.tables import directories
from tilewright.tables.directory import COUNT, LAST_USED, UNKNOWN_ROW, Directory
from tilewright.tables.grouping import Distinct
from tilewright.tables.journal import Step

_FIRST_CAPACITY = 256


class Admission:
    """Admits every key at once."""

    kind = "none"

    def __init__(self, min_count: int) -> None:
        self.min_count = min_count

    @staticmethod
    def count_together(admissions: Sequence[Any], absent: Distinct, steps: list[int]) -> tuple[Tensor, list[Step]]:
        """How often each key has now been seen, for several tables of this kind. Those that reach `min_count` get rows.

        The steps must be committed together with those rows.
        """
        return absent.occurrences, []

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
    kind = "exact"

    def __init__(self, min_count: int, device: torch.device) -> None:
        super().__init__(min_count)
        self._directory = Directory.empty(_FIRST_CAPACITY, device)

    @staticmethod
    def count_together(admissions: Sequence[Any], absent: Distinct, steps: list[int]) -> tuple[Tensor, list[Step]]:
        keys, occurrences, _, starts = absent
        totals, waiting = torch.empty_like(keys), [each._directory for each in admissions]
        rows = directories.search(waiting, keys, starts, (), steps, occurrences, totals)
        waits = totals < absent.spread([each.min_count for each in admissions])
        is_new = waits & (rows == UNKNOWN_ROW)
        rooms = [each._with_room(count) for each, count in zip(admissions, absent.tally(is_new), strict=True)]
        rows.masked_scatter_(is_new, torch.cat([free for _, free in rooms]))
        # Removing rows costs a pass over all of them, so those of admitted keys stay, with a count of 0, until needed.
        counts = totals * waits

        def enter() -> None:
            directories.enter([directory for directory, _ in rooms], keys, starts, rows, counts, steps)
            for admission, (directory, _) in zip(admissions, rooms, strict=True):
                admission._directory = directory

        return totals, [enter]

    def forget(self, last_used: int) -> None:
        rows = self._directory.rows_in_use()
        self._directory = self._directory.without(rows[self._directory.usage[rows, LAST_USED] <= last_used])

    def discard(self, keys: Tensor) -> None:
        rows = self._directory.find(keys)
        self._directory.usage[rows[rows != UNKNOWN_ROW], COUNT] = 0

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
            self._directory, rows = self._with_room(len(keys := state["waiting_keys"]))
            self._directory.enter(keys, rows, state["waiting_counts"], state["waiting_last_used"])

    def _with_room(self, count: int) -> tuple[Directory, Tensor]:
        directory = self._directory
        if directory.capacity_for(count) > directory.capacity:
            directory = directory.without((directory.usage[:, COUNT] == 0).nonzero().view(-1))
            # Half stays free, so that the next such pass is far off.
            directory = directory.grown(2 * (len(directory) + count))
        return directory.reserve(count)


class BloomCounts(Admission):
    """Takes fixed memory. It may admit a key early, and never late. It forgets nothing."""

    kind = "bloom"

    def __init__(self, min_count: int, size: int, hashes: int, device: torch.device) -> None:
        super().__init__(min_count)
        self._counters = torch.zeros(size, dtype=torch.int32, device=device)
        self._hashes = hashes

    @staticmethod
    def count_together(admissions: Sequence[Any], absent: Distinct, steps: list[int]) -> tuple[Tensor, list[Step]]:
        # More than `min_count` tells nothing, and could in time overflow a counter.
        keys, occurrences, _, starts = absent
        most = absent.spread([each.min_count for each in admissions])
        filters = [each._counters for each in admissions], [each._hashes for each in admissions]
        estimates = directories.bloom_add(*filters, keys, starts, torch.minimum(occurrences, most))
        return torch.maximum(torch.minimum(estimates, most), occurrences), []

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
            keys, amounts = state["waiting_keys"].contiguous(), state["waiting_counts"].clamp(max=self.min_count)
            directories.bloom_add([self._counters], [self._hashes], keys, [0, len(keys)], amounts.contiguous())


def new_admission(min_count: int, bloom: tuple[int, int] | None, device: torch.device) -> Admission:
    """`bloom` is the size of a filter and its number of hashes, or None to count exactly."""
    if min_count <= 1:
        return Admission(min_count)
    return ExactCounts(min_count, device) if bloom is None else BloomCounts(min_count, *bloom, device)
