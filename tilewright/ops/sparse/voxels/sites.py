"""The occupied positions of a grid. They never change, so what is derived from them cannot go stale."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.sparse.voxels.neighbours import Window, find_own_neighbours, reader_keys
from tilewright.kernels.tiling.sizes import power_of_two
from tilewright.ops.hashing import hash_find, hash_insert_
from tilewright.ops.sparse.voxels.grid import LARGEST_INDEX, Grid
from tilewright.ops.sparse.voxels.links import Links, built_to_last, present_entries

# Most searches are for empty positions, and end only at an empty slot.
_SLOTS_FOR_A_SITE = 4


class Sites:
    """Voxel tensors share this object, and with it the neighbour tables, which are freed with the last of them.

    Its tensors are its own, and are made outside inference mode so that a backward pass may save them.
    """

    def __init__(self, grid: Grid, axes: Tensor, keys: Tensor, coords_dtype: torch.dtype) -> None:
        if len(keys) > LARGEST_INDEX:
            raise ValueError(f"A voxel tensor holds fewer than 2**31 sites, not {len(keys)}")
        self.grid = grid
        self.axes = axes
        self.keys = keys
        self.coords_dtype = coords_dtype
        self._submanifold: dict[Window, Links] = {}
        self._strided: dict[Window, tuple[Sites, Links]] = {}

    @classmethod
    @torch.inference_mode(False)
    def from_coords(cls, coords: Any, grid: Grid) -> Sites:
        _check_coords(coords, grid)
        axes = coords.new_zeros((4, len(coords)), dtype=torch.int32)
        axes[0], axes[-len(grid.shape) :] = coords[:, 0], coords[:, 1:].T
        keys = grid.keys_of(axes)
        _check_distinct(keys, coords)
        return cls(grid, axes, keys, coords.dtype)

    @classmethod
    @torch.inference_mode(False)
    def from_keys(cls, keys: Tensor, grid: Grid, coords_dtype: torch.dtype) -> Sites:
        """The keys are distinct and inside the grid."""
        return cls(grid, grid.axes_of(keys), keys.clone(), coords_dtype)

    def __reduce__(self) -> tuple[Any, ...]:
        """Tables stay behind. They are many times larger, and are tiled for a device that `torch.load` may change."""
        return Sites, (self.grid, self.axes, self.keys, self.coords_dtype)

    def __len__(self) -> int:
        return self.keys.shape[0]

    def coords(self) -> Tensor:
        return torch.stack([self.axes[0], *self.axes[-len(self.grid.shape) :]], 1).to(self.coords_dtype)

    @torch.inference_mode(False)
    def to(self, device: torch.device) -> Sites:
        if device == self.keys.device:
            return self
        return Sites(self.grid, self.axes.to(device), self.keys.to(device), self.coords_dtype)

    @cached_property
    @built_to_last()
    def _slots(self) -> Tensor:
        slots = self.keys.new_zeros((power_of_two(_SLOTS_FOR_A_SITE * len(self)), 2))
        hash_insert_(slots, self.keys, torch.arange(1, len(self) + 1, device=slots.device))
        return slots

    def equals(self, other: Sites) -> bool:
        """Also in their order."""
        return self is other or (self.grid == other.grid and torch.equal(self.keys, other.keys))

    def rows_of(self, keys: Tensor) -> Tensor:
        """-1 for a key that is not among the sites."""
        return hash_find(self._slots, keys, 0, None) - 1

    def union(self, other: Sites) -> Sites:
        """One of the two if it holds the other, so that its tables serve again."""
        if self.equals(other) or not len(extra := other.keys[self.rows_of(other.keys) < 0]):
            return self
        if len(self) + len(extra) == len(other):
            return other
        return Sites.from_keys(torch.cat([self.keys, extra]).sort().values, self.grid, self.coords_dtype)

    def submanifold(self, window: Window) -> Links:
        """The window is centred, and has stride 1."""
        if window not in self._submanifold:
            with built_to_last():
                self._submanifold[window] = Links(find_own_neighbours(self.axes, self._slots, self.grid.shape, window))
        return self._submanifold[window]

    def strided(self, function: str, window: Window) -> tuple[Sites, Links]:
        """The positions whose window holds a site, in row-major order, and what they read."""
        if window not in self._strided:
            self._strided[window] = self._find_readers(self.grid.after(function, window), window)
        return self._strided[window]

    @built_to_last()
    def _find_readers(self, grid: Grid, window: Window) -> tuple[Sites, Links]:
        taps, sources, keys = present_entries(reader_keys(self.axes, grid.shape, window))
        readers = Sites.from_keys(keys.unique(), grid, self.coords_dtype)
        return readers, Links.between(window.taps, taps, (readers.rows_of(keys), len(readers)), (sources, len(self)))


def _check_coords(coords: Any, grid: Grid) -> None:
    if not isinstance(coords, Tensor) or coords.dtype not in (torch.int32, torch.int64):
        found = coords.dtype if isinstance(coords, Tensor) else type(coords).__name__
        raise TypeError(f"VoxelTensor: coords must be an int32 or int64 tensor, not {found}")
    sizes = (grid.batch_size, *grid.shape)
    if coords.dim() != 2 or coords.shape[1] != len(sizes):
        raise ValueError(
            f"VoxelTensor: coords must have the size [sites, {len(sizes)}], a batch index and then a coordinate for "
            f"each axis of {list(grid.shape)}, but got {list(coords.shape)}"
        )
    if (outside := (coords < 0) | (coords >= coords.new_tensor(sizes))).any():
        row = int(outside.nonzero()[0, 0])
        raise IndexError(
            f"VoxelTensor: coords[{row}] is {coords[row].tolist()}, which is out of range for "
            f"batch_size {grid.batch_size} and spatial_shape {list(grid.shape)}"
        )


def _check_distinct(keys: Tensor, coords: Tensor) -> None:
    if (keys[1:] > keys[:-1]).all():
        return
    ordered, rows = keys.sort(stable=True)
    if len(repeats := (ordered[1:] == ordered[:-1]).nonzero()):
        first, second = rows[int(repeats[0]) :][:2].tolist()
        raise ValueError(
            f"VoxelTensor: coords[{first}] and coords[{second}] are both {coords[first].tolist()}. "
            "Sites must not be repeated; voxelize merges the points of a voxel"
        )
