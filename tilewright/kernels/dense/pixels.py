"""Cover a batch of images or volumes with tiles, for kernels in which each element of the result gathers its own.

A tile's last axis is the one that is contiguous in the result. It is (pixels, channels) for channels-last images, and
otherwise (image rows, positions in a row). Coordinates are tiles that broadcast to that shape.
"""

from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared.math import cdiv as ceil_div
from tilewright.kernels.tiling.sizes import cdiv


class Ncdhw(NamedTuple):
    """The sizes or the strides of a batch. Images have no `d`."""

    n: int
    c: int
    d: int | None
    h: int
    w: int

    @classmethod
    def of(cls, numbers: Sequence[int]) -> "Ncdhw":
        n, c, *deep, h, w = numbers
        return cls(n, c, deep[0] if deep else None, h, w)

    def tiles(self, channels_last: bool, block_rows: int, block_columns: int) -> int:
        across, columns = (self.w, self.c) if channels_last else (self.c, self.w)
        return cdiv(self.n * (1 if self.d is None else self.d) * self.h * across, block_rows) * cdiv(
            columns, block_columns
        )


@triton.jit
def coordinates(
    shape, CHANNELS_LAST: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, INDEX: tl.constexpr
):
    """This program's n, c, d, h and w within `shape`, and which of them exist."""
    length = shape.c if CHANNELS_LAST else shape.w
    program = tl.program_id(0).to(INDEX)
    blocks = ceil_div(length, BLOCK_COLUMNS)
    rows = program // blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = (program % blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    lines = rows // shape.w if CHANNELS_LAST else rows
    outer, d = lines // shape.h, 0
    h = (lines - outer * shape.h)[:, None]
    if shape.d is not None:
        slices, outer = outer, outer // shape.d
        d = (slices - outer * shape.d)[:, None]
    if CHANNELS_LAST:
        n, c, w = outer, columns, (rows - lines * shape.w)[:, None]
    else:
        n = outer // shape.c
        c, w = (outer - n * shape.c)[:, None], columns
    return n[:, None], c, d, h, w, (n < shape.n)[:, None] & (columns < length)


@triton.jit
def offsets(strides, n, c, d, h, w):
    start = n * strides.n
    if strides.d is not None:
        start += d * strides.d
    return start + c * strides.c + h * strides.h + w * strides.w


@triton.jit
def within(position, stop):
    """Unlike `math.is_within`, these comparisons show a compiler where a row of a tile starts and stops."""
    return (position >= 0) & (position < stop)
