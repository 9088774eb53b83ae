"""The tier for the keys that are not on the device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.ops.hashing import hash_insert_
from tilewright.tables.directory import COUNT, FREE, RESERVED_ROWS, UNKNOWN_ROW, Directory, slot_count
from tilewright.tables.listing import Tier
from tilewright.tables.moves import bytes_a_row, move_rows, slabs_of
from tilewright.tables.spill import Column, ForkGuard, Spill


class RowForm(NamedTuple):
    width: int
    dtype: torch.dtype


def forms_of(tensors: Mapping[str, Tensor]) -> dict[str, RowForm]:
    return {name: RowForm(tensor.shape[1], tensor.dtype) for name, tensor in tensors.items()}


@dataclass(frozen=True, eq=False)
class ColdTier:
    """A key that turns hot keeps its row here, out of use, so a move never has to delete from the slots.

    `length` counts the keys that are in use. Only `write`, `enter` and `retire` write. The other changes allocate and
    return a new tier, so that a full disk harms nothing.
    """

    spill: Spill
    directory: Directory
    columns: Mapping[str, Column]
    length: int
    guard: ForkGuard

    @classmethod
    def empty(cls, spill: Spill, forms: Mapping[str, RowForm], capacity: int = 0) -> ColdTier:
        rows = RESERVED_ROWS + capacity
        directory = Directory(
            spill.zeros((rows,), torch.int64),
            spill.zeros((rows, 2), torch.int64).fill_(FREE),
            spill.zeros((slot_count(capacity), 2), torch.int64),
            torch.arange(RESERVED_ROWS, rows, out=spill.zeros((capacity,), torch.int64), device="cpu"),
        )
        columns = {name: spill.column((rows, form.width), form.dtype) for name, form in forms.items()}
        return cls(spill, directory, columns, 0, ForkGuard(spill))

    @classmethod
    def of_keys(cls, spill: Spill, forms: Mapping[str, RowForm], keys: Tensor, usage: Tensor) -> ColdTier:
        """The keys get rows of zeros, in their order."""
        tier = cls.empty(spill, forms, len(keys))
        directory, rows = tier.directory.reserve(len(keys))
        directory.keys[RESERVED_ROWS:], directory.usage[RESERVED_ROWS:] = keys, usage
        hash_insert_(directory.slots, keys, rows)
        return replace(tier, directory=directory, length=len(keys))

    @classmethod
    def copy_of(
        cls, spill: Spill, keys: Tensor, usage: Tensor, rows: Tensor, tensors: Mapping[str, Tensor]
    ) -> ColdTier:
        """`keys` have these `rows` in `tensors`."""
        tier = cls.of_keys(spill, forms_of(tensors), keys, usage)
        places = torch.arange(RESERVED_ROWS, RESERVED_ROWS + len(keys), device="cpu")
        for name, target in tier.tensors.items():
            move_rows(tensors[name], rows, target, places)
        return tier

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: column.tensor for name, column in self.columns.items()}

    @property
    def tier(self) -> Tier:
        return Tier(self.directory, self.tensors)

    def copied(self) -> ColdTier:
        """Keys may get other rows."""
        rows = self.directory.rows_in_use()
        return self.copy_of(self.spill, self.directory.keys[rows], self.directory.usage[rows], rows, self.tensors)

    def reformed(self, forms: Mapping[str, RowForm]) -> ColdTier:
        """With these tensors. One that it has is cast, and a new one is zero."""
        columns = {}
        for name, form in forms.items():
            old = self.columns.get(name)
            if old is not None and old.tensor.dtype == form.dtype:
                columns[name] = old
            else:
                columns[name] = self.spill.column((len(self.directory.keys), form.width), form.dtype)
                if old is not None:
                    columns[name].tensor.copy_(old.tensor)
        return replace(self, columns=columns)

    def with_rows_for(self, keys: Tensor) -> tuple[ColdTier, Tensor, Tensor]:
        """A tier that has a row for each of these distinct keys, those rows, and the positions of the new keys."""
        rows = self.directory.find(keys)
        new = (rows == UNKNOWN_ROW).nonzero().view(-1)
        tier = self if len(new) <= len(self.directory.free) else self._grown(len(self.directory) + len(new))
        directory, reserved = tier.directory.reserve(len(new))
        return replace(tier, directory=directory), rows.index_copy_(0, new, reserved), new

    def write(self, rows: Tensor, sources: Mapping[str, Tensor], source_rows: Tensor) -> None:
        self.guard.before_write()
        for name, source in sources.items():
            move_rows(source, source_rows, self.columns[name].tensor, rows)

    def enter(self, keys: Tensor, rows: Tensor) -> None:
        """Gives reserved rows to new keys, which are not yet in use. Repeating this changes nothing."""
        self.guard.before_write()
        self.directory.link(keys, rows)

    def retire(self, rows: Tensor) -> None:
        self.guard.before_write()
        self.directory.usage.numpy()[rows.numpy(), COUNT] = FREE

    def without(self, rows: Tensor) -> ColdTier:
        """Also frees the rows that hot keys kept. The result holds once `retire` has been called on `rows`."""
        old, spill = self.directory, self.spill
        stays = (old.usage[:, COUNT] >= 0).index_fill_(0, rows, False)
        kept, unused = stays.nonzero().view(-1), (~stays).nonzero().view(-1)[RESERVED_ROWS:]
        slots, free = spill.zeros(old.slots.shape, torch.int64), spill.zeros(unused.shape, torch.int64).copy_(unused)
        hash_insert_(slots, old.keys[kept], kept)
        return replace(self, directory=Directory(old.keys, old.usage, slots, free), length=len(kept))

    def _grown(self, needed: int) -> ColdTier:
        old, spill = self.directory, self.spill
        # A file grows without being copied, so it can afford small steps.
        capacity = max(needed, 2 * old.capacity if spill.folder is None else old.capacity + old.capacity // 4)
        rows, had = RESERVED_ROWS + capacity, len(old.keys)
        keys, usage = spill.zeros((rows,), torch.int64), spill.zeros((rows, 2), torch.int64)
        keys[:had], usage[:had], usage[had:] = old.keys, old.usage, FREE
        free = spill.zeros((len(old.free) + rows - had,), torch.int64)
        free[: len(old.free)] = old.free
        torch.arange(had, rows, out=free[len(old.free) :], device="cpu")
        slots = old.slots
        if slot_count(capacity) > len(slots):
            slots = spill.zeros((slot_count(capacity), 2), torch.int64)
            for slab in slabs_of(len(old.slots), bytes_a_row(slots)):
                hash_insert_(slots, *old.slots[slab].t().contiguous())
        columns = {name: spill.lengthened(column, rows) for name, column in self.columns.items()}
        return replace(self, directory=Directory(keys, usage, slots, free), columns=columns)
