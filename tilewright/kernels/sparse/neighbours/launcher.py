"""Build neighbour arrays, and the two forms in which convolutions read them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.shared.hashing import key_tile
from tilewright.kernels.shared.segments import length_to_sort
from tilewright.kernels.shared.sizes import cdiv
from tilewright.kernels.sparse.neighbours import kernels, tiles
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.launch import launch

# Enough to tell rare taps from frequent ones.
_SAMPLED_SITES = 1024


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

    @classmethod
    def of(cls, tap_count: int, taps: Tensor, readers: Tensor, sources: Tensor) -> Pairs:
        """`taps` is sorted."""
        starts = torch.searchsorted(taps.contiguous(), torch.arange(tap_count + 1, device=taps.device))
        return cls(readers.int(), sources.int(), starts)

    def reversed(self) -> Pairs:
        return Pairs(self.sources, self.readers, self.starts)


def reader_keys(axes: Tensor, shape: Sequence[int], window: Window) -> Tensor:
    """(taps, sites): the key of the position in a grid of `shape` that reads each site through each tap, or -1."""
    keys = axes.new_empty((window.taps, axes.shape[1]), dtype=torch.int64)
    _launch_readers(keys, axes, shape, window, window.taps, None)
    return keys


def find_own_neighbours(axes: Tensor, slots: Tensor, shape: Sequence[int], window: Window) -> Tensor:
    """For a centred window of stride 1. The taps after the centre mirror those before it, and need no search."""
    count, centre = axes.shape[1], window.taps // 2
    neighbours = axes.new_full((window.taps, count), -1)
    torch.arange(count, out=neighbours[centre], device=axes.device)
    _launch_readers(neighbours, axes, shape, window, centre, slots)
    return neighbours


def _launch_readers(
    out: Tensor, axes: Tensor, shape: Sequence[int], window: Window, taps: int, slots: Tensor | None
) -> None:
    tile, count, searches = key_tile(target_of(axes)), axes.shape[1], slots is not None
    launch(
        kernels.readers_kernel,
        (cdiv(count, tile.keys),),
        *(out, axes, count, axes.new_tensor(_geometry(shape, window), dtype=torch.int64), taps),
        *(slots, 0 if slots is None else len(slots), searches, tile.wide_loads, tile.keys),
        num_warps=tile.num_warps,
    )


def _geometry(shape: Sequence[int], window: Window) -> list[int]:
    """For z, y and x: size, stride and padding. Then for each tap and axis: its offset's `divmod` by the stride."""
    axes = [(1, 1, 1, 0, 1), *zip(shape, *window, strict=True)][-3:]
    shifts = [[divmod(tap * dilation, stride) for tap in range(taps)] for _, taps, stride, _, dilation in axes]
    sizes = [number for size, _, stride, padding, _ in axes for number in (size, stride, padding)]
    return sizes + [number for z, y, x in itertools.product(*shifts) for number in (*z, *y, *x)]


def arrange(neighbours: Tensor) -> Table:
    (taps, count), height = neighbours.shape, tiles.table_tile(target_of(neighbours)).sites
    order, programs = _order_by_mask(neighbours), cdiv(count, height)
    empty = neighbours.new_empty
    table = Table(empty((programs, taps, height)), empty((programs, taps)), empty(programs), order)
    launch(kernels.arrange_kernel, (programs,), *table[:3], neighbours, order, count, taps, height, num_warps=2)
    return table


def _order_by_mask(neighbours: Tensor) -> Tensor:
    taps, count = neighbours.shape
    padded = length_to_sort(count, neighbours)
    keys = neighbours.new_empty(padded)
    # Sorting gathers the sites of the highest bits best, and rare taps would waste the most if they were scattered.
    ranking = (neighbours[:, :: 1 + count // _SAMPLED_SITES] >= 0).sum(1).argsort(stable=True)
    grid = (cdiv(padded, tiles.KEY_BLOCK),)
    launch(kernels.mask_keys_kernel, grid, keys, neighbours, ranking, count, padded, taps, tiles.KEY_BLOCK)
    return keys.argsort(stable=True)[:count].int()


def list_pairs(neighbours: Tensor) -> Pairs:
    taps, readers, sources = present_entries(neighbours)
    return Pairs.of(len(neighbours), taps, readers, sources)


def present_entries(array: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The tap, the site and the value of each entry of a (taps, sites) array that is not -1."""
    taps, sites = (array >= 0).nonzero(as_tuple=True)
    return taps, sites, array.view(-1).index_select(0, sites.add(taps, alpha=array.shape[1]))
