"""Gives each key a row, and keeps track of how the rows are used."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.sizes import power_of_two
from tilewright.ops.hashing import hash_find, hash_insert_, hash_rehash, hash_touch_
from tilewright.runtime.pages import in_huge_pages

# No key has either of these rows, and they stay zero.
PADDING_ROW = 0
UNKNOWN_ROW = 1
RESERVED_ROWS = 2
# The columns of `usage`. A row with no key has a negative count.
COUNT, LAST_USED = 0, 1
_FREE = -1
# With more slots in use, the longest probe of a tile of keys grows fast.
_SLOTS_A_KEY = 3


class Directory:
    """`keys` and `usage` have an entry for each row."""

    def __init__(self, capacity: int, device: torch.device) -> None:
        self.keys = torch.zeros(RESERVED_ROWS + capacity, dtype=torch.int64, device=device)
        self.usage = filled((RESERVED_ROWS + capacity, 2), _FREE, torch.int64, device)
        self.slots = filled((power_of_two(_SLOTS_A_KEY * capacity), 2), 0, torch.int64, device)
        self._free = torch.arange(RESERVED_ROWS, RESERVED_ROWS + capacity, device=device)

    def __len__(self) -> int:
        return self.capacity - len(self._free)

    @property
    def capacity(self) -> int:
        return len(self.keys) - RESERVED_ROWS

    def find(self, keys: Tensor, padding_key: int | None = None) -> Tensor:
        return hash_find(self.slots, keys, UNKNOWN_ROW, padding_key)

    def touch(self, keys: Tensor, occurrences: Tensor | None, step: int, padding_key: int | None = None) -> Tensor:
        """Like `find`, and counts the keys that have a row."""
        return hash_touch_(self.slots, self.usage, keys, occurrences, step, UNKNOWN_ROW, padding_key)

    def add(self, keys: Tensor, counts: Tensor | int, last_used: Tensor | int) -> Tensor:
        """Rows for distinct keys that have none. There must be room."""
        rows, self._free = self._free[: len(keys)], self._free[len(keys) :]
        hash_insert_(self.slots, keys, rows)
        self.keys[rows] = keys
        self.usage[rows, COUNT], self.usage[rows, LAST_USED] = counts, last_used
        return rows

    def capacity_for(self, new_keys: int) -> int:
        needed = len(self) + new_keys
        return self.capacity if needed <= self.capacity else max(needed, 2 * self.capacity)

    def grow(self, capacity: int) -> None:
        """Keys keep their rows. If memory runs out, nothing has changed."""
        if capacity > self.capacity:
            rows = RESERVED_ROWS + capacity
            self.slots, self._free, self.keys, self.usage = (
                hash_rehash(self.slots, power_of_two(_SLOTS_A_KEY * capacity)),
                torch.cat([self._free, torch.arange(len(self.keys), rows, device=self.keys.device)]),
                lengthened(self.keys, rows),
                lengthened(self.usage, rows, _FREE),
            )

    def remove(self, rows: Tensor) -> None:
        """Rebuilding the slots leaves no tombstones to slow a probe, or to hide a key from an insert."""
        if len(rows):
            self.usage[rows] = _FREE
            self._free = torch.cat([rows, self._free])
            kept = self.rows_in_use()
            hash_insert_(self.slots.zero_(), self.keys[kept], kept)

    def rows_in_use(self) -> Tensor:
        return (self.usage[:, COUNT] >= 0).nonzero().view(-1)

    def rows_by_key(self) -> Tensor:
        """The rows in use, with their keys ascending."""
        rows = self.rows_in_use()
        return rows[self.keys[rows].argsort()]

    def move(self, device: torch.device) -> None:
        tensors = (self.keys, self.usage, self.slots, self._free)
        self.keys, self.usage, self.slots, self._free = (each.to(device) for each in tensors)


def filled(shape: tuple[int, ...], value: int, dtype: torch.dtype | None, device: Any) -> Tensor:
    return in_huge_pages(torch.empty(shape, dtype=dtype, device=device)).fill_(value)


def lengthened(tensor: Tensor, rows: int, fill: int = 0) -> Tensor:
    result = in_huge_pages(tensor.new_empty((rows, *tensor.shape[1:])))
    result[: len(tensor)] = tensor
    result[len(tensor) :] = fill
    return result
