"""Walk tensors of one shape and any strides in tiles. Tuples of sizes and strides run innermost first."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared.math import cdiv as ceil_div
from tilewright.kernels.tiling import space
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.sizes import cdiv, power_of_two
from tilewright.runtime.spec import Sizes, Spec
from tilewright.runtime.targets import Target

WARPS = 4
# A shorter dimension wastes most of a tile's axis, however well it lies in memory.
SHORT = 8
# Less work than this is not worth waking a thread for.
CPU_PROGRAM = 16384
# A CPU reads a whole tile of one operand before the next. Short tiles keep all of the streams from memory busy.
_CPU_STREAM = 256


@triton.jit
def strided_offset(index, sizes, strides):
    """Where the element with this flat index lies. A single dimension needs no division, and so stays contiguous."""
    offset = index * 0
    for dim in tl.static_range(len(sizes)):
        if dim + 1 < len(sizes):
            offset += index % sizes[dim] * strides[dim]
            index = index // sizes[dim]
        else:
            offset += index * strides[dim]
    return offset


@triton.jit
def _locate_in_layout(starts, layout, tile, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """An operand that is constant along a row gets one pointer a row."""
    column_tiles, row_tiles = ceil_div(layout.columns, BLOCK_COLUMNS), ceil_div(layout.rows, BLOCK_ROWS)
    offs_column = tile % column_tiles * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    offs_row = tile // column_tiles % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    plane = tile // column_tiles // row_tiles
    row_mask = offs_row < layout.rows
    ptrs, masks = (), ()
    for i in tl.static_range(len(starts)):
        plane_ptr = starts[i] + strided_offset(plane, layout.plane_sizes, layout.plane_strides[i])
        row_ptrs = plane_ptr + strided_offset(offs_row, layout.row_sizes, layout.row_strides[i])
        if len(layout.column_strides[i]) == 0:
            ptrs += (row_ptrs,)
            masks += (row_mask,)
        else:
            ptrs += (row_ptrs[:, None] + offs_column * layout.column_strides[i][0],)
            masks += (row_mask[:, None] & (offs_column < layout.columns),)
    return ptrs, masks


@triton.jit
def locate(starts, size, layout, tile, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    """The tile's pointers into each operand, and their masks. With an empty `layout` they are a run of `size`."""
    if len(layout) > 0:
        ptrs, masks = _locate_in_layout(starts, layout, tile, BLOCK_ROWS, BLOCK_COLUMNS)
    else:
        offs = tile * (BLOCK_ROWS * BLOCK_COLUMNS) + tl.arange(0, BLOCK_ROWS * BLOCK_COLUMNS)[None, :]
        ptrs, masks = (), ()
        for i in tl.static_range(len(starts)):
            ptrs += (starts[i] + offs,)
            masks += (offs < size,)
    return ptrs, masks


@triton.jit
def load_tile(ptrs, mask, DTYPE: tl.constexpr):
    """One value a row is loaded as a vector. As a column, a GPU would load it again for each element of the row."""
    values = tl.load(ptrs, mask, other=0).to(DTYPE)
    if len(ptrs.shape) == 1:
        values = values[:, None]
    return values


@triton.jit
def count_tiles(size, layout, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    if len(layout) > 0:
        tiles = tl.cast(ceil_div(layout.columns, BLOCK_COLUMNS), INDEX) * ceil_div(layout.rows, BLOCK_ROWS)
        for dim in tl.static_range(len(layout.plane_sizes)):
            tiles *= layout.plane_sizes[dim]
    else:
        tiles = ceil_div(tl.cast(size, INDEX), BLOCK_ROWS * BLOCK_COLUMNS)
    return tiles


class Dimension(NamedTuple):
    """`strides` has one entry for each operand."""

    size: int
    strides: Sizes


def broadcast_strides(x: Spec, rank: int) -> Sizes:
    """The strides of a tensor that is expanded to `rank` dimensions."""
    return (0,) * (rank - x.ndim) + tuple(0 if n == 1 else step for n, step in zip(x.shape, x.stride(), strict=True))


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


def sizes_of(dimensions: Sequence[Dimension]) -> Sizes:
    return tuple(dimension.size for dimension in dimensions)


def strides_of(dimensions: Sequence[Dimension], operand: int) -> Sizes:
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


def map_geometry(*operands: Spec) -> MapGeometry:
    """The first operand is an output, to which the others broadcast."""
    shape, numbers = operands[0].shape, range(len(operands))
    dimensions = collapse(dimensions_of(shape, [broadcast_strides(operand, len(shape)) for operand in operands]))
    column, *outer = dimensions or [Dimension(1, (1,) * len(operands))]
    if 0 in shape or (not outer and set(column.strides) == {1}):
        return MapGeometry((), math.prod(shape))
    # Where an input lies across the output, its adjacent elements make the tile's other axis.
    crossed = [
        dimension
        for dimension in outer
        if dimension.size >= SHORT and any(dimension.strides[i] == 1 and column.strides[i] > 1 for i in numbers)
    ]
    rows = crossed[:1] or outer
    planes = [dimension for dimension in outer if dimension not in rows]
    layout = Layout(
        columns=column.size,
        rows=math.prod(sizes_of(rows)),
        row_sizes=sizes_of(rows),
        plane_sizes=sizes_of(planes),
        column_strides=tuple((stride,) if stride else () for stride in column.strides),
        row_strides=tuple(strides_of(rows, i) for i in numbers),
        plane_strides=tuple(strides_of(planes, i) for i in numbers),
    )
    return MapGeometry(layout, layout.columns, layout.rows, math.prod(layout.plane_sizes), bool(crossed))


class MapTile(NamedTuple):
    """A program takes `steps` tiles."""

    rows: int
    columns: int
    steps: int
    num_warps: int = WARPS

    def programs(self, geometry: MapGeometry) -> int:
        return cdiv(geometry.tiles(self.rows, self.columns), self.steps)

    def options(self) -> dict[str, int]:
        return dict(BLOCK_ROWS=self.rows, BLOCK_COLUMNS=self.columns, STEPS=self.steps, num_warps=self.num_warps)


def gpu_elements(target: Target, itemsize: int) -> int:
    """Two 128-bit loads a thread."""
    return WARPS * target.warp_size * 32 // itemsize


def tile_width(columns: int, elements: int) -> int:
    """A short row fits one tile. A long one is cut so that its last, partial tile is a small part of it."""
    if columns <= 32:
        return 4 if columns <= 4 else power_of_two(columns, 16)
    if columns >= 4 * elements:
        return elements
    return 256 if columns >= 1024 or columns % 256 == 0 else 64


def _map_fits(target: Target, tile: Any, problem: Any) -> bool:
    return (tile.rows == 1 or not problem.single_row) and space.holds(target, tile.rows * tile.columns, tile)


_MAP_FIELDS = {"rows": space.powers(1, 1024), "columns": space.powers(4, 4096), "steps": space.powers(1, 512)}


@tunable(space.Space(_MAP_FIELDS, _map_fits, {"num_warps": space.WARPS}))
def map_tile(target: Target, columns: int, single_row: bool, transposes: bool, itemsize: int) -> MapTile:
    if transposes:
        elements = 1024 if target.is_cpu else gpu_elements(target, itemsize)
        width = tile_width(min(columns, 32), elements)
    else:
        elements = _CPU_STREAM if target.is_cpu else gpu_elements(target, itemsize)
        width = elements if single_row else tile_width(columns, elements)
    return MapTile(elements // width, width, CPU_PROGRAM // elements if target.is_cpu else 1)
