"""Which site reads which through each tap of a window. Each form is built when it is first needed, and then kept."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.sparse.voxels.neighbours import Pairs, Table, arrange
from tilewright.runtime.torch_private import DisableTorchDispatch


class Wiring(NamedTuple):
    """The fields of two `Table`s and of `Pairs`, as the operators take them. Only gradients need the last two."""

    table: list[Tensor]
    reverse: list[Tensor]
    pairs: list[Tensor]

    def reversed(self) -> Wiring:
        readers, sources, starts = self.pairs
        return Wiring(self.reverse, self.table, [sources, readers, starts])


@contextmanager
def built_to_last() -> Iterator[None]:
    """For work that only the first call does.

    What is built during inference may be saved for a backward pass later. And selective checkpointing matches the
    operators of its two passes by counting them, so it must not see these.
    """
    with torch.inference_mode(False), DisableTorchDispatch():
        yield


class Links:
    """Without `reverse`, a set of sites reads itself. This holds no `Sites`, which would make a reference cycle."""

    def __init__(self, neighbours: Tensor, reverse: Tensor | None = None) -> None:
        self.neighbours = neighbours
        self.reverse = reverse

    @classmethod
    def between(cls, tap_count: int, taps: Tensor, readers: tuple[Tensor, int], sources: tuple[Tensor, int]) -> Links:
        """From pairs that are sorted by tap. Each side is a row for each pair, and its number of sites."""

        def spread(places: Tensor, count: int, values: Tensor) -> Tensor:
            array = values.new_full((tap_count * count,), -1)
            return array.scatter_(0, places.add(taps, alpha=count), values).view(tap_count, count)

        (reader_rows, reader_count), (source_rows, source_count) = readers, sources
        pairs = _grouped_by_tap(tap_count, taps, reader_rows, source_rows)
        links = cls(spread(reader_rows, reader_count, pairs.sources), spread(source_rows, source_count, pairs.readers))
        links._pairs = pairs
        return links

    @cached_property
    def _table(self) -> Table[Tensor]:
        return Table(*arrange(self.neighbours))

    @cached_property
    def _reverse_table(self) -> Table[Tensor]:
        if self.reverse is not None:
            return Table(*arrange(self.reverse))
        # Two sites read each other through opposite taps.
        return self._table._replace(taps=len(self.neighbours) - 1 - self._table.taps)

    @cached_property
    def _pairs(self) -> Pairs[Tensor]:
        return _grouped_by_tap(len(self.neighbours), *present_entries(self.neighbours))

    def wiring(self, differentiable: bool, inverse: bool = False) -> Wiring:
        with built_to_last():
            if not differentiable:
                return Wiring(list(self._reverse_table if inverse else self._table), [], [])
            wiring = Wiring(list(self._table), list(self._reverse_table), list(self._pairs))
            return wiring.reversed() if inverse else wiring


def _grouped_by_tap(tap_count: int, taps: Tensor, readers: Tensor, sources: Tensor) -> Pairs[Tensor]:
    """`taps` is sorted."""
    starts = torch.searchsorted(taps.contiguous(), torch.arange(tap_count + 1, device=taps.device))
    return Pairs(readers.int(), sources.int(), starts)


def present_entries(array: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tap, the site and the value of each entry of a (taps, sites) array that is not -1."""
    taps, sites = (array >= 0).nonzero(as_tuple=True)
    return taps, sites, array.view(-1).index_select(0, sites.add(taps, alpha=array.shape[1]))
