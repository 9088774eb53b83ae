"""A table's keys in ascending order, wherever their rows lie, and the way back from such an order into a table."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.tables.directory import RESERVED_ROWS, Directory
from tilewright.tables.moves import bytes_a_row, slabs_of


class RowForm(NamedTuple):
    width: int
    dtype: torch.dtype


def forms_of(tensors: Mapping[str, Tensor]) -> dict[str, RowForm]:
    return {name: RowForm(tensor.shape[1], tensor.dtype) for name, tensor in tensors.items()}


class Tier(NamedTuple):
    """`tensors` are the weight and the moments, by name. A key is in use in one tier only."""

    directory: Directory
    tensors: Mapping[str, Tensor]
    places: Tensor | None = None

    def positions(self, rows: Tensor) -> Tensor:
        """Where in the `tensors` these rows of the directory are."""
        return rows if self.places is None else self.places[rows]


class Listing(NamedTuple):
    """Key `n` has its rows in `sources[origins[n]]`, at `positions[n]`. Those are not copied, and the rest is."""

    keys: Tensor
    usage: Tensor
    origins: Tensor
    positions: Tensor
    sources: Sequence[Mapping[str, Tensor]]

    @classmethod
    def of(cls, tiers: Sequence[Tier], chosen: Sequence[Tensor] | None = None) -> Listing:
        """Of the `chosen` rows of each tier, or else of all. It is on the device of the last tier."""
        chosen = [tier.directory.rows_in_use() for tier in tiers] if chosen is None else chosen
        keys, order = joined(
            tiers, [tier.directory.keys[rows] for tier, rows in zip(tiers, chosen, strict=True)]
        ).sort()
        positions = joined(tiers, [tier.positions(rows) for tier, rows in zip(tiers, chosen, strict=True)])[order]
        sources = [tier.tensors for tier in tiers]
        if len(tiers) == 1:
            usage = tiers[0].directory.usage.index_select(0, positions)
            return cls(keys, usage, keys.new_zeros(()).expand(len(keys)), positions, sources)
        usage = joined(tiers, [tier.directory.usage[rows] for tier, rows in zip(tiers, chosen, strict=True)])
        origins = joined(tiers, [torch.full_like(rows, n, dtype=torch.uint8) for n, rows in enumerate(chosen)])
        return cls(keys, usage.index_select(0, order), origins[order], positions, sources)

    def on_cpu(self) -> Listing:
        """All but the `sources`."""
        return Listing(self.keys.cpu(), self.usage.cpu(), self.origins.cpu(), self.positions.cpu(), self.sources)

    def read(self, name: str, index: slice | Tensor = slice(None)) -> Tensor:
        """A copy of some keys' rows of the weight or a moment."""
        origins, positions, last = self.origins[index], self.positions[index], self.sources[-1][name]
        if len(self.sources) == 1:
            return last.index_select(0, positions)
        rows = last.new_empty(len(positions), last.shape[1])
        for slab in slabs_of(len(rows), bytes_a_row(last)):
            for origin, source in enumerate(each[name] for each in self.sources):
                places = (origins[slab] == origin).nonzero().view(-1)
                rows[slab][places] = source.index_select(0, positions[slab][places].to(source.device)).to(rows.device)
        return rows


def joined(tiers: Sequence[Tier], parts: Sequence[Tensor]) -> Tensor:
    """A tensor from each tier, as one on the device of the last, which may hold more than a GPU could."""
    return parts[0] if len(tiers) == 1 else torch.cat([each.to(tiers[-1].directory.keys.device) for each in parts])


class Slab(NamedTuple):
    """Some rows of the weight or a moment. `read` gives keys and their rows, as often as it is called."""

    name: str
    read: Callable[[], tuple[Tensor, Tensor]]

    @classmethod
    def of(cls, name: str, state: Mapping[str, Tensor]) -> Slab:
        return cls(name, lambda: (state["keys"], state[name]))

    def held(self) -> Slab:
        """Reads it now."""
        keys_and_rows = self.read()
        return Slab(self.name, lambda: keys_and_rows)

    def write(self, targets: Mapping[str, Tensor], directory: Directory) -> None:
        """`directory` is new, and gave the keys their rows in order. A slab is mostly a run of those."""
        target, (keys, values) = targets[self.name], self.read()
        first = int(directory.find((keys := keys.to(target.device))[:1]).sum())
        in_use = directory.keys[: RESERVED_ROWS + len(directory)]
        if first >= RESERVED_ROWS and torch.equal(in_use[first : first + len(keys)], keys):
            target[first : first + len(keys)] = values
        else:
            target.index_copy_(0, directory.find(keys), values.to(target.device, target.dtype))
