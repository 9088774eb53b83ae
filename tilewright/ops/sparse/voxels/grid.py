"""A batch of grids, in which each position has one int64 key, and the windows that slide over it."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.dense.conv.geometry import output_length
from tilewright.kernels.sparse.voxels.neighbours import Window
from tilewright.ops.checks import is_integer

# Coordinates and row numbers are stored as int32.
LARGEST_INDEX = 2**31 - 1
Sizes = int | Sequence[int]


class Grid(NamedTuple):
    """A position's key is its place in row-major order. `axes` are int32 (4, sites): batch, z, y, x; z is 0 in 2D."""

    batch_size: int
    shape: tuple[int, ...]

    @classmethod
    def checked(cls, function: str, batch_size: Any, shape: Any) -> Grid:
        sides: list[Any] = list(shape) if isinstance(shape, Iterable) else [None]
        if not all(map(is_integer, (batch_size, *sides))):
            raise TypeError(
                f"{function}: spatial_shape must be a sequence of ints and batch_size an int, "
                f"but got {shape!r} and {batch_size!r}"
            )
        grid = cls(operator.index(batch_size), tuple(map(operator.index, sides)))
        if len(sides) not in (2, 3) or min(grid.shape) < 1 or grid.batch_size < 0:
            raise ValueError(
                f"{function}: spatial_shape must be 2 or 3 positive sizes and batch_size must not be negative, "
                f"but got {list(grid.shape)} and {grid.batch_size}"
            )
        if max(grid.sizes) > LARGEST_INDEX or max(grid.batch_size, 1) * math.prod(grid.shape) >= 2**63:
            raise ValueError(
                f"{function}: {grid.batch_size} grids of {list(grid.shape)} are too large. Each size must be "
                "below 2**31 and their product below 2**63. Use larger voxels or a smaller range"
            )
        return grid

    @property
    def sizes(self) -> tuple[int, ...]:
        """Of all four axes."""
        return self.batch_size, *(1, *self.shape)[-3:]

    def keys_of(self, axes: Tensor) -> Tensor:
        keys = axes[0].long()
        for coordinates, size in zip(axes[1:], self.sizes[1:], strict=True):
            keys = torch.add(coordinates, keys, alpha=size)
        return keys

    def axes_of(self, keys: Tensor) -> Tensor:
        axes = keys.new_empty((4, len(keys)), dtype=torch.int32)
        for axis in (3, 2, 1):
            outer = keys.div(self.sizes[axis], rounding_mode="trunc")
            axes[axis], keys = keys.sub(outer, alpha=self.sizes[axis]), outer
        axes[0] = keys
        return axes

    def after(self, function: str, window: Window) -> Grid:
        """The grid of a dense convolution's output."""
        shape = [
            output_length(size + 2 * padding, taps, stride, dilation)
            for size, taps, stride, padding, dilation in zip(self.shape, *window, strict=True)
        ]
        if min(shape) < 1:
            raise RuntimeError(
                f"{function}: the kernel {list(window.kernel)} with dilation {list(window.dilation)} is larger than "
                f"the grid {list(self.shape)} with padding {list(window.padding)}"
            )
        return Grid.checked(function, self.batch_size, shape)


def checked_window(function: str, dims: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Window:
    return Window(
        _each_axis(function, "the kernel size", kernel, dims, 1),
        _each_axis(function, "stride", stride, dims, 1),
        _each_axis(function, "padding", padding, dims, 0),
        _each_axis(function, "dilation", dilation, dims, 1),
    )


def _each_axis(function: str, name: str, value: Any, dims: int, least: int) -> tuple[int, ...]:
    values = list(value) if isinstance(value, Sequence) else [value]
    if not all(map(is_integer, values)):
        raise TypeError(f"{function}: {name} must be an int or {dims} ints, but got {value!r}")
    if len(values) not in (1, dims) or not all(least <= each <= LARGEST_INDEX for each in values):
        raise RuntimeError(f"{function}: {name} must be 1 or {dims} ints from {least} to 2**31 - 1, but got {value!r}")
    return tuple(map(operator.index, values)) * (dims // len(values))
