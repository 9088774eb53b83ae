"""See tensors of any rank and strides as rows that run along one dimension. A tile is (rows, columns)."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.strided import SHORT, Dimension
from tilewright.kernels.tiling.sizes import cdiv, power_of_two
from tilewright.runtime.spec import Sizes
from tilewright.runtime.targets import Target


class RowSizes(NamedTuple):
    """Along a row, along the dimension that tiles cut, and along the others, innermost first."""

    columns: int
    rows: int
    outer: Sizes


class RowStrides(NamedTuple):
    column: int
    row: int
    outer: Sizes


@triton.jit
def program_rows(sizes, BLOCK_ROWS: tl.constexpr, INDEX: tl.constexpr):
    """This program's position in the dimensions that are not tiled, and its rows in the one that is."""
    program = tl.program_id(0).to(INDEX)
    blocks = math.cdiv(sizes.rows, BLOCK_ROWS)
    return program // blocks, program % blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)


@triton.jit
def row_starts(ptr, strides, sizes, outer, rows):
    for axis in tl.static_range(len(sizes.outer)):
        ptr += outer % sizes.outer[axis] * strides.outer[axis]
        outer = outer // sizes.outer[axis]
    return ptr + rows * strides.row


@triton.jit
def tile_pointers(starts, strides, columns):
    return starts[:, None] + columns[None, :] * strides.column


@triton.jit
def tile_mask(sizes, rows, columns):
    return (rows < sizes.rows)[:, None] & (columns < sizes.columns)[None, :]


@triton.jit
def add_exponentials(peak, total, x):
    """Extend each row's maximum and its sum of exp(x - maximum) by a tile. A NaN shows in the sum."""
    new_peak = tl.maximum(peak, tl.max(x, 1))
    shift = math.finite_shift(new_peak)
    return new_peak, total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift[:, None]), 1)


class RowTile(NamedTuple):
    """A row that is longer than `columns` is streamed through the tile."""

    rows: int
    columns: int
    warps: int

    def options(self) -> dict[str, int]:
        return dict(BLOCK_ROWS=self.rows, BLOCK_COLUMNS=self.columns, num_warps=self.warps)


def gpu_row_tile(target: Target, length: int, count: int, interleaved: bool, largest: int, per_thread: int) -> RowTile:
    """Short rows share a tile. One that holds whole rows may have up to `largest` elements."""
    fewest_rows = power_of_two(count, 16, 32) if interleaved else 1
    columns = power_of_two(length, 2)
    if columns * fewest_rows > largest:
        columns = min(256 * per_thread, largest) // fewest_rows
    rows = max(min(4 * target.warp_size * per_thread, largest) // columns, fewest_rows)
    if interleaved:
        rows = power_of_two(count, fewest_rows, rows)
    return RowTile(rows, columns, power_of_two(rows * columns // (per_thread * target.warp_size), 4, 16))


class Rows(NamedTuple):
    sizes: RowSizes
    strides: tuple[RowStrides | None, ...]
    # Some tensor is contiguous from one row to the next, rather than along a row.
    interleaved: bool

    def programs(self, block_rows: int) -> int:
        return cdiv(self.sizes.rows, block_rows) * prod(self.sizes.outer)


def rows_of(shape: Sizes, dim: int, *strides: Sizes | None) -> Rows:
    """Each tensor has `shape`, or is None. One with a value for each row has stride 0 along `dim`."""
    present = [each for each in strides if each is not None]
    dimensions = [Dimension(size, tuple(steps)) for size, *steps in zip(shape, *present, strict=True)]
    along = dimensions.pop(dim) if shape else Dimension(1, (1,) * len(present))
    others = _merged(dimensions) or [Dimension(1, (0,) * len(present))]
    adjacent = [
        other
        for tensor, step in enumerate(along.strides)
        for other in others
        if step != 0 and other.strides[tensor] == 1 and other.size >= SHORT
    ]
    tiled = adjacent[0] if adjacent else max(others, key=lambda other: other.size)
    others.remove(tiled)
    others.reverse()
    by_tensor = zip(along.strides, tiled.strides, *(other.strides for other in others), strict=True)
    found = (RowStrides(column, row, tuple(outer)) for column, row, *outer in by_tensor)
    sizes = RowSizes(along.size, tiled.size, tuple(other.size for other in others))
    return Rows(sizes, tuple(None if each is None else next(found) for each in strides), bool(adjacent))


def _merged(dimensions: Sequence[Dimension]) -> list[Dimension]:
    """Drop dimensions of size 1, and join neighbours that every tensor steps through as one."""
    merged: list[Dimension] = []
    for size, strides in dimensions:
        if size == 1:
            continue
        if merged and all(outer == size * inner for outer, inner in zip(merged[-1].strides, strides, strict=True)):
            size *= merged.pop().size
        merged.append(Dimension(size, strides))
    return merged
