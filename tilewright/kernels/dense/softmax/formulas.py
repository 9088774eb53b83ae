"""What kernels that reduce rows share. `sizes` and `strides` come from `Rows`, and a tile is (rows, columns)."""

import triton
import triton.language as tl

from tilewright.kernels.shared.math import cdiv


@triton.jit
def program_rows(sizes, BLOCK_ROWS: tl.constexpr, INDEX: tl.constexpr):
    """This program's position in the dimensions that are not tiled, and its rows in the one that is."""
    program = tl.program_id(0).to(INDEX)
    blocks = cdiv(sizes[1], BLOCK_ROWS)
    return program // blocks, program % blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)


@triton.jit
def row_starts(ptr, strides, sizes, outer, rows):
    for axis in tl.static_range(2, len(sizes)):
        ptr += outer % sizes[axis] * strides[axis]
        outer = outer // sizes[axis]
    return ptr + rows * strides[1]


@triton.jit
def tile_pointers(starts, strides, columns):
    return starts[:, None] + columns[None, :] * strides[0]


@triton.jit
def tile_mask(sizes, rows, columns):
    return (rows < sizes[1])[:, None] & (columns < sizes[0])[None, :]


@triton.jit
def finite_shift(peak):
    """What to subtract before `exp`. A stretch of -inf must add zero to a row's sum, not NaN."""
    return tl.where(peak == float("-inf"), 0, peak)


@triton.jit
def add_exponentials(peak, total, x):
    """Extend each row's maximum and its sum of exp(x - maximum) by a tile. A NaN shows in the sum."""
    new_peak = tl.maximum(peak, tl.max(x, 1))
    shift = finite_shift(new_peak)
    return new_peak, total * tl.exp(peak - shift) + tl.sum(tl.exp(x - shift[:, None]), 1)
