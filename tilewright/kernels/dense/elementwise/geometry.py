"""Reduce shapes and strides to the few dimensions that a kernel walks. Everything here runs innermost first."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from tilewright.kernels.shared.sizes import cdiv, power_of_two

Sizes = tuple[int, ...]
# A shorter dimension wastes most of a tile's axis, however well it lies in memory.
_SHORT = 8
_LONG_ROW = 512
_MANY_ROWS = 4096


class Dimension(NamedTuple):
    """`strides` has one entry for each operand."""

    size: int
    strides: Sizes


def broadcast_strides(shape: Sequence[int], strides: Sequence[int], rank: int) -> Sizes:
    """The strides of a tensor that is expanded to `rank` dimensions."""
    return (0,) * (rank - len(shape)) + tuple(0 if n == 1 else step for n, step in zip(shape, strides, strict=True))


def collapse(dimensions: Iterable[Dimension]) -> list[Dimension]:
    """Sort by the first operand's strides, and merge neighbours that every operand walks as one."""
    merged: list[Dimension] = []
    for size, strides in sorted(dimensions, key=lambda dimension: dimension.strides[0] or math.inf):
        if size == 1:
            continue
        if merged and strides == tuple(merged[-1].size * stride for stride in merged[-1].strides):
            merged[-1] = Dimension(merged[-1].size * size, merged[-1].strides)
        else:
            merged.append(Dimension(size, strides))
    return merged


def dimensions_of(shape: Sequence[int], strides: Iterable[Sizes]) -> list[Dimension]:
    return [Dimension(size, tuple(steps)) for size, *steps in zip(shape, *strides, strict=True)][::-1]


def _sizes(dimensions: Sequence[Dimension]) -> Sizes:
    return tuple(dimension.size for dimension in dimensions)


def _strides(dimensions: Sequence[Dimension], operand: int) -> Sizes:
    return tuple(dimension.strides[operand] for dimension in dimensions)


class Layout(NamedTuple):
    """A stack of planes of rows, as a kernel takes it. An operand that is constant along a row has no column stride."""

    columns: int
    rows: int
    row_sizes: Sizes
    plane_sizes: Sizes
    column_strides: tuple[Sizes, ...]
    row_strides: tuple[Sizes, ...]
    plane_strides: tuple[Sizes, ...]


class MapGeometry(NamedTuple):
    """`layout` is empty where all operands are one run of `columns` elements."""

    layout: Layout | tuple[()]
    columns: int
    rows: int = 1
    planes: int = 1
    transposes: bool = False

    @property
    def is_single_row(self) -> bool:
        return self.rows * self.planes == 1

    def tiles(self, block_rows: int, block_columns: int) -> int:
        if not self.layout:
            return cdiv(self.columns, block_rows * block_columns)
        return cdiv(self.columns, block_columns) * cdiv(self.rows, block_rows) * self.planes


@functools.lru_cache(maxsize=4096)
def map_geometry(*operands: tuple[Sizes, Sizes]) -> MapGeometry:
    """Each operand is a shape and its strides. The first is an output, to which the others broadcast."""
    shape, numbers = operands[0][0], range(len(operands))
    dimensions = collapse(dimensions_of(shape, [broadcast_strides(*operand, len(shape)) for operand in operands]))
    column, *outer = dimensions or [Dimension(1, (1,) * len(operands))]
    if 0 in shape or (not outer and set(column.strides) == {1}):
        return MapGeometry((), math.prod(shape))
    # Where an input lies across the output, its adjacent elements make the tile's other axis.
    crossed = [
        dimension
        for dimension in outer
        if dimension.size >= _SHORT and any(dimension.strides[i] == 1 and column.strides[i] > 1 for i in numbers)
    ]
    rows = crossed[:1] or outer
    planes = [dimension for dimension in outer if dimension not in rows]
    layout = Layout(
        columns=column.size,
        rows=math.prod(_sizes(rows)),
        row_sizes=_sizes(rows),
        plane_sizes=_sizes(planes),
        column_strides=tuple((stride,) if stride else () for stride in column.strides),
        row_strides=tuple(_strides(rows, i) for i in numbers),
        plane_strides=tuple(_strides(planes, i) for i in numbers),
    )
    return MapGeometry(layout, layout.columns, layout.rows, math.prod(layout.plane_sizes), bool(crossed))


class SumGeometry(NamedTuple):
    """The fields up to `outer_summed_strides` are `sum_kernel`'s arguments.

    Short adjacent rows are read `folds` at a time, as one long row, which leaves that many sums for each column.
    """

    kept: int
    kept_stride: int
    out_stride: int
    summed: int
    summed_stride: int
    outer_kept_sizes: Sizes
    outer_kept_strides: Sizes
    outer_out_strides: Sizes
    outer_summed_sizes: Sizes
    outer_summed_strides: Sizes
    outer_kept: int
    outer_summed: int
    sums_columns: bool
    folds: int


@functools.lru_cache(maxsize=4096)
def sum_geometry(shape: Sizes, strides: Sizes, out_shape: Sizes, out_strides: Sizes) -> SumGeometry:
    dimensions = dimensions_of(shape, [strides, broadcast_strides(out_shape, out_strides, len(shape))])
    kept, outer_kept = _tile_axis(collapse(each for each in dimensions if each.strides[1]))
    summed, outer_summed = _tile_axis(collapse(each for each in dimensions if not each.strides[1]))
    folds = 1
    if not outer_kept and kept.strides == (1, 1) and summed.strides[0] == kept.size and summed.size >= _MANY_ROWS:
        folds = math.gcd(summed.size, power_of_two(_LONG_ROW // kept.size))
        kept, summed = Dimension(kept.size * folds, (1, 1)), Dimension(summed.size // folds, (kept.size * folds, 0))
    return SumGeometry(
        kept=kept.size,
        kept_stride=kept.strides[0],
        out_stride=kept.strides[1],
        summed=summed.size,
        summed_stride=summed.strides[0],
        outer_kept_sizes=_sizes(outer_kept),
        outer_kept_strides=_strides(outer_kept, 0),
        outer_out_strides=_strides(outer_kept, 1),
        outer_summed_sizes=_sizes(outer_summed),
        outer_summed_strides=_strides(outer_summed, 0),
        outer_kept=math.prod(_sizes(outer_kept)),
        outer_summed=math.prod(_sizes(outer_summed)),
        sums_columns=(kept.strides[0] or math.inf) <= (summed.strides[0] or math.inf) and kept.size > 1,
        folds=folds,
    )


def _tile_axis(dimensions: list[Dimension]) -> tuple[Dimension, list[Dimension]]:
    """The dimension that a tile spans, and the others."""
    if not dimensions:
        return Dimension(1, (0, 0)), []
    sizes = _sizes(dimensions)
    chosen = 0 if sizes[0] >= _SHORT else sizes.index(max(sizes))
    return dimensions[chosen], dimensions[:chosen] + dimensions[chosen + 1 :]
