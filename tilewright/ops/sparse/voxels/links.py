"""Which site reads which through each tap of a window. Each form is built when it is first needed, and then kept."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from torch import Tensor

from tilewright.kernels.sparse.neighbours.launcher import Pairs, Table, arrange, list_pairs
from tilewright.runtime.torch_private import DisableTorchDispatch

# A table, the reverse table and the pairs, as the operators take them.
Wiring = tuple[list[Tensor], list[Tensor], list[Tensor]]


@contextmanager
def built_to_last() -> Iterator[None]:
    """For work that only the first call does.

    What is built during inference may be saved for a backward pass later. And selective checkpointing matches the
    operators of its two passes by counting them, so it must not see these.
    """
    with torch.inference_mode(False), DisableTorchDispatch():
        yield


class Links:
    """It refers to no sites, so they form no cycle with it. Without `reverse`, the readers are their own sources."""

    def __init__(self, neighbours: Tensor, reverse: Tensor | None = None) -> None:
        self.neighbours = neighbours
        self.reverse = reverse

    @classmethod
    def between(cls, tap_count: int, taps: Tensor, readers: tuple[Tensor, int], sources: tuple[Tensor, int]) -> Links:
        """From pairs that are sorted by tap. Each side is a row for each pair, and its number of sites."""

        def spread(places: Tensor, count: int, values: Tensor) -> Tensor:
            array = values.new_full((tap_count * count,), -1)
            return array.scatter_(0, places.add(taps, alpha=count), values).view(tap_count, count)

        pairs = Pairs.of(tap_count, taps, readers[0], sources[0])
        links = cls(spread(*readers, pairs.sources), spread(*sources, pairs.readers))
        links._pairs = pairs
        return links

    @cached_property
    def _table(self) -> Table:
        return arrange(self.neighbours)

    @cached_property
    def _reverse_table(self) -> Table:
        return self._table.mirrored() if self.reverse is None else arrange(self.reverse)

    @cached_property
    def _pairs(self) -> Pairs:
        return list_pairs(self.neighbours)

    def wiring(self, differentiable: bool, inverse: bool = False) -> Wiring:
        """What only gradients need is left empty unless it is `differentiable`."""
        with built_to_last():
            if not differentiable:
                return list(self._reverse_table if inverse else self._table), [], []
            if inverse:
                return list(self._reverse_table), list(self._table), list(self._pairs.reversed())
            return list(self._table), list(self._reverse_table), list(self._pairs)
