"""Copy rows of many matrices, of any widths, in a launch. shared/catalog.py says what a column is."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.kernels.shared import math
from tilewright.kernels.shared.catalog import (
    ASSERTING,
    Extents,
    Slices,
    find_entry,
    launch_over,
    read,
    sizes_of,
    starts_of,
    target_of,
    usual_width,
)
from tilewright.kernels.shared.gather import RowLayout, load_ids, load_rows, lookup_tile, store_rows
from tilewright.kernels.tiling.sizes import cdiv


class Sources(NamedTuple):
    start: Any
    rows: Any
    width: Any
    row_stride: Any
    column_stride: Any

    @classmethod
    def of(cls, matrices: Sequence[Tensor]) -> "Sources":
        rows, widths = zip(*[each.shape for each in matrices], strict=True)
        strides = map(Extents, zip(*map(Tensor.stride, matrices), strict=True))
        return cls(matrices, rows, Extents(widths), *strides)

    @classmethod
    def within(cls, flat: Tensor, widths: Sequence[int]) -> "Sources":
        """A row may start at any element, whose number is then the row's."""
        ones = Extents([1] * len(widths))
        return cls(flat, [len(flat)] * len(widths), Extents(widths), ones, ones)


@triton.jit
def layout_of(entry, SOURCES: tl.constexpr):
    return RowLayout(read(entry, SOURCES.width), read(entry, SOURCES.row_stride), read(entry, SOURCES.column_stride))


class _Moves(NamedTuple):
    first_program: Any
    count: Any
    out: Any
    picks: Any = None
    places: Any = None
    scales: Any = None
    argmax: Any = None
    positions: Any = None
    others: Any = None


@triton.jit
def move_rows_kernel(
    catalog, C: tl.constexpr, SOURCES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    entry, part = find_entry(catalog, C.first_program, tl.program_id(0))
    width = read(entry, SOURCES.width)
    layout = layout_of(entry, SOURCES)
    blocks = math.cdiv(width, BLOCK_COLUMNS)
    numbers = part // blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = part % blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    present = numbers < read(entry, C.count)
    picks, found = numbers, present
    if C.picks is not None:
        picks, found = load_ids(read(entry, C.picks), numbers, present, read(entry, SOURCES.rows))
    values = load_rows(read(entry, SOURCES.start), layout, picks, found, columns)
    if C.scales is not None:
        values = math.widen(values) * tl.load(read(entry, C.scales) + numbers, present, 0)[:, None]
    if C.argmax is not None:
        positions = tl.load(read(entry, C.positions) + numbers, present, 0).to(tl.int32)
        argmax = load_rows(read(entry, C.argmax), RowLayout(width, width, 1), picks, found, columns)
        values = tl.where(argmax == positions[:, None], values, 0)
    if C.places is not None:
        places = tl.load(read(entry, C.places) + numbers, present, 0)
        store_rows(read(entry, C.out), RowLayout(width, 1, 1), places, present, columns, values)
    else:
        store_rows(read(entry, C.out), RowLayout(width, width, 1), numbers, present, columns, values)


@triton.jit
def rows_differ_kernel(
    catalog, C: tl.constexpr, SOURCES: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
):
    entry, part = find_entry(catalog, C.first_program, tl.program_id(0))
    width, numbers = read(entry, SOURCES.width), part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    layout = layout_of(entry, SOURCES)
    present = numbers < read(entry, C.count)
    picks = tl.load(read(entry, C.picks) + numbers, present, 0)
    places = tl.load(read(entry, C.places) + numbers, present, 0)
    differs = tl.zeros((BLOCK_ROWS,), tl.int32)
    for start in range(0, width, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS)
        own = load_rows(read(entry, SOURCES.start), layout, picks, present, columns)
        other = load_rows(read(entry, C.others), RowLayout(width, 1, 1), places, present, columns)
        differs |= tl.max((own != other).to(tl.int32), 1)
    tl.store(read(entry, C.out) + numbers, differs, present)


def move_rows(sources: Sources, counts: Sequence[int], out: Any, device: torch.device, **columns: Any) -> None:
    """For each entry and `i` below its count, `out[i] = source[picks[i]] * scales[i]`. No width is zero.

    `out` is contiguous. With `places`, row `i` starts at that element of it. Picks are checked, and are `i` if left
    out. With `argmax`, an element is zero unless `argmax[picks[i]]` is `positions[i]` in its column.
    """
    tile = lookup_tile(target_of(device), usual_width(sources.width))
    sizes = zip(counts, sources.width, strict=True)
    programs = starts_of([cdiv(count, tile.rows) * cdiv(width, tile.columns) for count, width in sizes])
    launch_over(
        move_rows_kernel, {"C": _Moves(programs, counts, out, **columns), "SOURCES": sources}, device,
        BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns, num_warps=tile.warps, **ASSERTING,
    )  # fmt: skip


def rows_differ(sources: Sources, picks: Slices, others: Tensor, places: Tensor) -> Tensor:
    """For each pick, whether that row differs from the one at its place in the flat `others`. Both are trusted."""
    tile, starts = lookup_tile(target_of(others.device), usual_width(sources.width)), picks.starts
    counts, differs = sizes_of(starts), torch.empty_like(places, dtype=torch.int8)
    programs = starts_of([cdiv(count, tile.rows) for count in counts])
    columns = _Moves(programs, counts, Slices(differs, starts), picks, Slices(places, starts), others=others)
    launch_over(
        rows_differ_kernel, {"C": columns, "SOURCES": sources}, others.device,
        BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns, num_warps=tile.warps,
    )  # fmt: skip
    return differs.view(torch.bool)
