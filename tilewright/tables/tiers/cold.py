"""The tier for the keys that are not on the device."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from tilewright.ops.hashing import hash_insert_
from tilewright.tables.directory import COUNT, FREE, RESERVED_ROWS, UNKNOWN_ROW, Directory, lengthened
from tilewright.tables.listing import RowForm, Tier, forms_of
from tilewright.tables.moves import copy_rows, put_rows
from tilewright.tables.tiers.spill import Column, ForkGuard, Spill

_CPU = torch.device("cpu")
# Few of a batch's keys are sought here, so memory counts for more than the length of a probe.
_SLOTS_A_KEY = 1.5
_GROWTH = 1.25
# With this many places for each row in a file, a sweep finds about every second one vacant.
_PLACES_A_ROW = 4 / 3


@dataclass(frozen=True, eq=False)
class ColdTier:
    """A key that turns hot keeps its row in the `directory`, out of use, so a move never deletes from the slots.

    The values of a row that is in use are at `places[row]` in the `columns`. Rows that arrive fill the vacant places
    from the `cursor` on, in a sweep. If each went back to where it was, it would cost the disk a page for each column.

    `length` counts the keys in use. The methods that return a tier only allocate, so that a full disk harms nothing.
    """

    spill: Spill
    guard: ForkGuard
    directory: Directory
    places: Tensor
    columns: Mapping[str, Column]
    is_vacant: Tensor
    length: int
    cursor: int = 0

    @classmethod
    def empty(cls, spill: Spill, forms: Mapping[str, RowForm], capacity: int = 0) -> ColdTier:
        nothing = torch.empty(0, 2, dtype=torch.int64, device=_CPU)
        return cls.of_keys(spill, forms, nothing[:, 0], nothing)._with_rows(capacity)._with_places(capacity)

    @classmethod
    def of_keys(cls, spill: Spill, forms: Mapping[str, RowForm], keys: Tensor, usage: Tensor) -> ColdTier:
        """The keys get rows in their order, with zeros at the places of the same numbers."""
        count = RESERVED_ROWS + len(keys)
        columns = {name: spill.column((count, form.width), form.dtype) for name, form in forms.items()}
        directory = Directory.of_keys(keys, usage, len(keys), _SLOTS_A_KEY)
        places, is_vacant = torch.arange(count, device=_CPU), torch.zeros(count, dtype=torch.bool, device=_CPU)
        return cls(spill, ForkGuard(spill), directory, places, columns, is_vacant, len(keys))

    @classmethod
    def copy_of(
        cls, spill: Spill, keys: Tensor, usage: Tensor, places: Tensor, tensors: Mapping[str, Tensor]
    ) -> ColdTier:
        """`keys` have their values at these `places` in `tensors`."""
        places, order = places.sort()
        tier = cls.of_keys(spill, forms_of(tensors), keys[order], usage[order])
        tier.write(tier.places[RESERVED_ROWS:], tensors, places)
        return tier

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: column.tensor for name, column in self.columns.items()}

    @property
    def tier(self) -> Tier:
        return Tier(self.directory, self.tensors, self.places)

    def in_use(self) -> tuple[Tensor, Tensor, Tensor]:
        """Copies of the keys, their usage and their places."""
        rows = self.directory.rows_in_use()
        return self.directory.keys[rows], self.directory.usage[rows], self.places[rows]

    def copied(self) -> ColdTier:
        """Keys may get other rows."""
        return self.copy_of(self.spill, *self.in_use(), self.tensors)

    def reformed(self, forms: Mapping[str, RowForm]) -> ColdTier:
        """With these tensors. One that it has is cast, and a new one is zero."""
        columns = {}
        for name, form in forms.items():
            old = self.columns.get(name)
            if old is not None and old.tensor.dtype == form.dtype:
                columns[name] = old
            else:
                columns[name] = self.spill.column((len(self.is_vacant), form.width), form.dtype)
                if old is not None:
                    columns[name].tensor.copy_(old.tensor)
        return replace(self, columns=columns)

    def with_rows_for(self, keys: Tensor) -> tuple[ColdTier, Tensor, Tensor]:
        """A tier that has a row for each of these distinct keys, those rows, and the positions of the new keys."""
        rows = self.directory.find(keys)
        new = (rows == UNKNOWN_ROW).nonzero().view(-1)
        tier = self._with_rows(len(self.directory) + len(new))
        directory, reserved = tier.directory.reserve(len(new))
        return replace(tier, directory=directory), rows.index_copy_(0, new, reserved), new

    def with_places_for(self, count: int) -> tuple[ColdTier, Tensor]:
        """A tier that counts so many more keys, and ascending vacant places for them."""
        tier = self._with_places(self.length + count)
        places, cursor = _sweep(tier.is_vacant, tier.cursor, count)
        return replace(tier, cursor=cursor, length=self.length + count), places

    def write(self, places: Tensor, sources: Mapping[str, Tensor], source_rows: Tensor) -> None:
        """To ascending vacant places, so nothing changes until they are settled."""
        self.guard.before_write()
        for name, source in sources.items():
            self.spill.write(self.columns[name], places, source, source_rows)

    def overwrite(self, name: str, rows: Tensor, source: Tensor, source_rows: Tensor) -> None:
        self.guard.before_write()
        copy_rows(source, source_rows, self.columns[name].tensor, self.places[rows])

    def settle(self, rows: Tensor, places: Tensor, usage: Tensor) -> None:
        """Puts rows into use, once their keys are linked to them."""
        self.places.numpy()[rows.numpy()], self.is_vacant.numpy()[places.numpy()] = places.numpy(), False
        put_rows(self.directory.usage, rows, usage)

    def retire(self, rows: Tensor) -> None:
        self.directory.usage.numpy()[rows.numpy(), COUNT] = FREE
        self.is_vacant.numpy()[self.places.numpy()[rows.numpy()]] = True

    def without(self, rows: Tensor) -> ColdTier:
        """Also frees the rows that hot keys kept. The result holds once `retire` has been called on `rows`."""
        old = self.directory
        stays = (old.usage[:, COUNT] >= 0).index_fill_(0, rows, False)
        kept, free = stays.nonzero().view(-1), (~stays).nonzero().view(-1)[RESERVED_ROWS:]
        hash_insert_(slots := torch.zeros_like(old.slots), old.keys[kept], kept)
        return replace(self, directory=Directory(old.keys, old.usage, slots, free), length=len(kept))

    def _with_rows(self, keys: int) -> ColdTier:
        if keys <= self.directory.capacity:
            return self
        directory = self.directory.grown(max(keys, int(_GROWTH * self.directory.capacity)), _SLOTS_A_KEY)
        return replace(self, directory=directory, places=lengthened(self.places, len(directory.keys)))

    def _with_places(self, keys: int) -> ColdTier:
        needed = RESERVED_ROWS + (keys if self.spill.folder is None else int(_PLACES_A_ROW * keys))
        if needed <= len(self.is_vacant):
            return self
        size = max(needed, int(_GROWTH * len(self.is_vacant)))
        columns = {name: self.spill.lengthened(column, size) for name, column in self.columns.items()}
        return replace(self, columns=columns, is_vacant=lengthened(self.is_vacant, size, True))


def _sweep(is_vacant: Tensor, cursor: int, count: int) -> tuple[Tensor, int]:
    """The next `count` vacant places, ascending, and the cursor after them. There must be so many."""
    found, reach = is_vacant.new_empty(0, dtype=torch.int64), 3 * count
    while len(found) < count:
        ahead, beyond_end = is_vacant[cursor : cursor + reach], max(0, cursor + reach - len(is_vacant))
        found = torch.cat([ahead.nonzero() + cursor, is_vacant[: min(beyond_end, cursor)].nonzero()]).view(-1)[:count]
        reach *= 4
    wrapped = int((found < cursor).count_nonzero())
    return found.roll(wrapped), int(found[-1]) + 1 if count else cursor
