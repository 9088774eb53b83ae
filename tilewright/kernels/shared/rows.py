"""See tensors of any rank and strides as rows that run along one dimension."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.kernels.shared.sizes import cdiv

Strides = tuple[int, ...]

# Fewer adjacent rows than this do not fill a vector.
_FEWEST_ADJACENT_ROWS = 8


class Rows(NamedTuple):
    """Sizes and strides are listed along a row, then along the dimension that tiles cut, then along the others."""

    sizes: tuple[int, ...]
    strides: tuple[Strides | None, ...]
    # Some tensor is contiguous from one row to the next, rather than along a row.
    interleaved: bool

    def programs(self, block_rows: int) -> int:
        return cdiv(self.sizes[1], block_rows) * math.prod(self.sizes[2:])


class _Dimension(NamedTuple):
    size: int
    strides: Strides


@functools.lru_cache(maxsize=4096)
def rows_of(shape: tuple[int, ...], dim: int, *strides: Strides | None) -> Rows:
    """Each tensor has `shape`, or is None. One with a value for each row has stride 0 along `dim`."""
    present = [each for each in strides if each is not None]
    dimensions = [_Dimension(size, tuple(steps)) for size, *steps in zip(shape, *present, strict=True)]
    along = dimensions.pop(dim)
    others = _merged(dimensions) or [_Dimension(1, (0,) * len(present))]
    adjacent = [
        other
        for tensor, step in enumerate(along.strides)
        for other in others
        if step != 0 and other.strides[tensor] == 1 and other.size >= _FEWEST_ADJACENT_ROWS
    ]
    tiled = adjacent[0] if adjacent else max(others, key=lambda other: other.size)
    others.remove(tiled)
    ordered = [along, tiled, *reversed(others)]
    found = zip(*(dimension.strides for dimension in ordered), strict=True)
    sizes = tuple(dimension.size for dimension in ordered)
    return Rows(sizes, tuple(None if each is None else next(found) for each in strides), bool(adjacent))


def _merged(dimensions: Sequence[_Dimension]) -> list[_Dimension]:
    """Drop dimensions of size 1, and join neighbours that every tensor steps through as one."""
    merged: list[_Dimension] = []
    for size, strides in dimensions:
        if size == 1:
            continue
        if merged and all(outer == size * inner for outer, inner in zip(merged[-1].strides, strides, strict=True)):
            size *= merged.pop().size
        merged.append(_Dimension(size, strides))
    return merged


@functools.lru_cache(maxsize=4096)
def packed_row_strides(shape: tuple[int, ...], dim: int) -> Strides:
    """The strides of a contiguous tensor with one value for each row."""
    sizes = (*shape[:dim], 1, *shape[dim + 1 :])
    return tuple(0 if axis == dim else math.prod(sizes[axis + 1 :]) for axis in range(len(shape)))
