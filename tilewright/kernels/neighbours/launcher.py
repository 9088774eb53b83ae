"""Build neighbour arrays, and the two forms in which convolutions read them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.hashing.tiles import key_tile
from tilewright.kernels.neighbours import kernels, tiles
from tilewright.kernels.sizes import cdiv
from tilewright.runtime.launch import launch
from tilewright.runtime.targets import target_of

# On a CPU, torch sorts this many integers by radix, which is so much faster that it pays to pad a quarter as many.
_RADIX_SORT_SIZE = 32768


class Window(NamedTuple):
    """Along each axis, position i and tap t read the source at `i * stride - padding + t * dilation`."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)


class Table(NamedTuple):
    """Sites in tiles, in the `order` of their masks of taps. All four tensors are int32.

    Tile i uses only the taps `taps[i, :used[i]]`. Through `taps[i, j]`, its sites read the rows `sources[i, j]`.
    """

    sources: Tensor
    taps: Tensor
    used: Tensor
    order: Tensor

    def mirrored(self) -> Table:
        """The reverse of a submanifold table, in which two sites read each other through opposite taps."""
        return self._replace(taps=self.taps.shape[1] - 1 - self.taps)


class Pairs(NamedTuple):
    """Row `readers[i]` reads row `sources[i]`. The pairs of tap t are those from `starts[t]` to `starts[t + 1]`."""

    readers: Tensor
    sources: Tensor
    starts: Tensor

    def reversed(self) -> Pairs:
        return Pairs(self.sources, self.readers, self.starts)


def find_neighbours(
    axes: Tensor, slots: Tensor, sources: int, shape: Sequence[int], window: Window
) -> tuple[Tensor, Tensor]:
    """What the sites at `axes` read among the `sources` sites in `slots`, and by which of them each source is read."""
    neighbours = axes.new_empty((window.taps, axes.shape[1]))
    reverse = axes.new_full((window.taps, sources), -1)
    _probe(neighbours, window.taps, (reverse, 0, sources), axes, slots, shape, window)
    return neighbours, reverse


def find_own_neighbours(axes: Tensor, slots: Tensor, shape: Sequence[int], window: Window) -> Tensor:
    """For a centred window of stride 1. The taps after the centre mirror those before it, and need no search."""
    count, centre = axes.shape[1], window.taps // 2
    neighbours = axes.new_full((window.taps, count), -1)
    torch.arange(count, out=neighbours[centre])
    _probe(neighbours, centre, (neighbours, 2 * centre * count, -count), axes, slots, shape, window)
    return neighbours


def _probe(
    neighbours: Tensor,
    taps: int,
    reverse: tuple[Tensor, int, int],
    axes: Tensor,
    slots: Tensor,
    shape: Sequence[int],
    window: Window,
) -> None:
    tile, count = key_tile(target_of(axes)), axes.shape[1]
    geometry = [(1, 1, 1, 0, 1), *zip(shape, *window, strict=True)][-3:]
    launch(
        kernels.neighbours_kernel,
        (cdiv(count, tile.keys),),
        *(neighbours, *reverse, slots, len(slots), axes, count, slots.new_tensor(geometry), taps),
        *(tile.wide_loads, tile.keys),
        num_warps=tile.num_warps,
    )


def arrange(neighbours: Tensor) -> Table:
    (taps, count), height = neighbours.shape, tiles.table_tile(target_of(neighbours)).sites
    order, programs = _order_by_mask(neighbours), cdiv(count, height)
    empty = neighbours.new_empty
    table = Table(empty((programs, taps, height)), empty((programs, taps)), empty(programs), order)
    launch(kernels.arrange_kernel, (programs,), *table[:3], neighbours, order, count, taps, height, num_warps=2)
    return table


def _order_by_mask(neighbours: Tensor) -> Tensor:
    taps, count = neighbours.shape
    padded = max(count, _RADIX_SORT_SIZE) if neighbours.is_cpu and count >= _RADIX_SORT_SIZE // 4 else count
    keys = neighbours.new_empty(padded)
    # Sorting gathers the sites of the highest bits best, and rare taps would waste the most if they were scattered.
    ranking = neighbours.clamp(max=0).sum(1, dtype=torch.int32).argsort(stable=True)
    grid = (cdiv(padded, tiles.KEY_BLOCK),)
    launch(kernels.mask_keys_kernel, grid, keys, neighbours, ranking, count, padded, taps, tiles.KEY_BLOCK)
    return keys.argsort(stable=True)[:count].int()


def list_pairs(neighbours: Tensor) -> Pairs:
    taps, readers = (neighbours >= 0).nonzero(as_tuple=True)
    starts = torch.searchsorted(taps.contiguous(), torch.arange(len(neighbours) + 1, device=taps.device))
    return Pairs(readers.int(), neighbours[taps, readers], starts)
