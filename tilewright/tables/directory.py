"""Gives each key a row, and keeps track of how the rows are used."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.tiling.sizes import power_of_two
from tilewright.ops.hashing import hash_find, hash_insert_, hash_rehash
from tilewright.runtime.pages import in_huge_pages

# No key has either of these rows, and they stay zero.
PADDING_ROW = 0
UNKNOWN_ROW = 1
RESERVED_ROWS = 2
# The columns of `usage`. A row with no key has a negative count.
COUNT, LAST_USED = 0, 1
FREE = -1
# With more slots in use, the longest probe of a tile of keys grows fast.
_SLOTS_A_KEY = 3


@dataclass(frozen=True, eq=False)
class Directory:
    """`keys` and `usage` have an entry for each row. `free` lists the rows that have no key.

    Only `enter`, `link` and a lookup write. Other changes return a new directory, which one assignment installs.
    """

    keys: Tensor
    usage: Tensor
    slots: Tensor
    free: Tensor

    @classmethod
    def empty(cls, capacity: int, device: torch.device, slots_a_key: float = _SLOTS_A_KEY) -> Directory:
        rows = RESERVED_ROWS + capacity
        return cls(
            torch.zeros(rows, dtype=torch.int64, device=device),
            filled((rows, 2), FREE, torch.int64, device),
            filled((_slot_count(capacity, slots_a_key), 2), 0, torch.int64, device),
            torch.arange(RESERVED_ROWS, rows, device=device),
        )

    @classmethod
    def of_keys(cls, keys: Tensor, usage: Tensor, capacity: int, slots_a_key: float = _SLOTS_A_KEY) -> Directory:
        """Distinct keys get the first rows, in their order."""
        empty, used = cls.empty(capacity, keys.device, slots_a_key), slice(RESERVED_ROWS, RESERVED_ROWS + len(keys))
        empty.keys[used], empty.usage[used] = keys, usage
        hash_insert_(empty.slots, empty.keys[used], empty.free[: len(keys)])
        return cls(empty.keys, empty.usage, empty.slots, empty.free[len(keys) :].clone())

    def __len__(self) -> int:
        return self.capacity - self.free.shape[0]

    @property
    def capacity(self) -> int:
        return self.keys.shape[0] - RESERVED_ROWS

    def find(self, keys: Tensor, padding_key: int | None = None) -> Tensor:
        return hash_find(self.slots, keys, UNKNOWN_ROW, padding_key)

    def reserve(self, count: int) -> tuple[Directory, Tensor]:
        """Rows for `enter`, and the directory in which they are no longer free. There must be room."""
        return Directory(self.keys, self.usage, self.slots, self.free[count:]), self.free[:count]

    def enter(self, keys: Tensor, rows: Tensor, counts: Tensor | int, last_used: Tensor | int) -> None:
        """Gives reserved rows to distinct keys that have none. Repeating this changes nothing."""
        self.usage[rows, COUNT], self.usage[rows, LAST_USED] = counts, last_used
        self.link(keys, rows)

    def link(self, keys: Tensor, rows: Tensor) -> None:
        """Like `enter`, and leaves the usage to the caller."""
        self.keys.index_copy_(0, rows, keys)
        hash_insert_(self.slots, keys, rows)

    def capacity_for(self, new_keys: int) -> int:
        needed = len(self) + new_keys
        return self.capacity if needed <= self.capacity else max(needed, 2 * self.capacity)

    def grown(self, capacity: int, slots_a_key: float = _SLOTS_A_KEY) -> Directory:
        """Keys keep their rows."""
        if capacity <= self.capacity:
            return self
        rows = RESERVED_ROWS + capacity
        return Directory(
            lengthened(self.keys, rows),
            lengthened(self.usage, rows, FREE),
            hash_rehash(self.slots, _slot_count(capacity, slots_a_key)),
            torch.cat([self.free, torch.arange(len(self.keys), rows, device=self.keys.device)]),
        )

    def without(self, rows: Tensor) -> Directory:
        """Rebuilding the slots leaves no tombstones to slow a probe, or to hide a key from an insert."""
        if not len(rows):
            return self
        usage = lengthened(self.usage, len(self.usage)).index_fill_(0, rows, FREE)
        slots = filled(self.slots.shape, 0, torch.int64, self.slots.device)
        smaller = Directory(self.keys, usage, slots, torch.cat([rows, self.free]))
        kept = smaller.rows_in_use()
        hash_insert_(slots, self.keys.index_select(0, kept), kept)
        return smaller

    def copied_to(self, device: torch.device) -> Directory:
        return Directory(*(each.to(device, copy=True) for each in (self.keys, self.usage, self.slots, self.free)))

    def rows_in_use(self) -> Tensor:
        return (self.usage[:, COUNT] >= 0).nonzero().view(-1)

    def rows_by_key(self) -> Tensor:
        """The rows in use, with their keys ascending."""
        rows = self.rows_in_use()
        return rows[self.keys[rows].argsort()]


def _slot_count(capacity: int, slots_a_key: float) -> int:
    return power_of_two(math.ceil(slots_a_key * capacity))


def filled(shape: tuple[int, ...], value: int, dtype: torch.dtype | None, device: Any) -> Tensor:
    return in_huge_pages(torch.empty(shape, dtype=dtype, device=device)).fill_(value)


def lengthened(tensor: Tensor, rows: int, fill: int = 0) -> Tensor:
    result = in_huge_pages(tensor.new_empty((rows, *tensor.shape[1:])))
    result[: len(tensor)] = tensor
    result[len(tensor) :] = fill
    return result
