"""Max pooling over a neighbour array. Features are contiguous (sites, width)."""

import triton
import triton.language as tl

from tilewright.kernels.shared.math import assume_multiples_of_8, cdiv, widen


@triton.jit
def _locate(width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    program, blocks = tl.program_id(0).to(tl.int64), cdiv(width, COLUMNS)
    return program // blocks * ROWS + tl.arange(0, ROWS), program % blocks * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _neighbours(neighbours_ptr, tap, sites, count, columns, width):
    """Each site's neighbour through a tap, the offsets of that neighbour's features, and which of them exist."""
    rows = tl.load(neighbours_ptr + tap * count + sites, sites < count, other=-1)
    offsets = (tl.maximum(rows, 0).to(tl.int64) * width)[:, None] + columns[None, :]
    return rows, offsets, (rows >= 0)[:, None] & (columns < width)[None, :]


@triton.jit(do_not_specialize=["count", "taps"])
def sparse_max_pool_kernel(
    out_ptr, winners_ptr, x_ptr, neighbours_ptr, count: tl.int64, taps, width,
    MULTIPLES_OF_8: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`winners` gets the row of each maximum. As in torch, that is the first of equal values, or the last NaN."""
    if MULTIPLES_OF_8 is not None:
        width = assume_multiples_of_8((width,), MULTIPLES_OF_8, 0)[0]
    sites, columns = _locate(width, ROWS, COLUMNS)
    best = widen(tl.zeros((ROWS, COLUMNS), x_ptr.dtype.element_ty))
    winners = tl.full((ROWS, COLUMNS), -1, tl.int32)
    for tap in range(taps):
        rows, offsets, present = _neighbours(neighbours_ptr, tap, sites, count, columns, width)
        if tl.max(rows) >= 0:
            values = widen(tl.load(x_ptr + offsets, present, other=0))
            wins = present & ((winners < 0) | (values > best) | (values != values))
            best, winners = tl.where(wins, values, best), tl.where(wins, rows[:, None], winners)
    own, mask = sites[:, None] * width + columns[None, :], (sites < count)[:, None] & (columns < width)[None, :]
    tl.store(out_ptr + own, best, mask)
    tl.store(winners_ptr + own, winners, mask)


@triton.jit(do_not_specialize=["count", "taps"])
def sparse_max_pool_grad_kernel(
    out_ptr, winners_ptr, grad_ptr, reverse_ptr, count: tl.int64, taps, width,
    MULTIPLES_OF_8: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each input site sums the gradients of the windows that it won."""
    if MULTIPLES_OF_8 is not None:
        width = assume_multiples_of_8((width,), MULTIPLES_OF_8, 0)[0]
    sites, columns = _locate(width, ROWS, COLUMNS)
    total = widen(tl.zeros((ROWS, COLUMNS), grad_ptr.dtype.element_ty))
    for tap in range(taps):
        rows, offsets, present = _neighbours(reverse_ptr, tap, sites, count, columns, width)
        if tl.max(rows) >= 0:
            won = tl.load(winners_ptr + offsets, present, other=-1) == sites.to(tl.int32)[:, None]
            total += tl.where(won, widen(tl.load(grad_ptr + offsets, present, other=0)), 0)
    mask = (sites < count)[:, None] & (columns < width)[None, :]
    tl.store(out_ptr + sites[:, None] * width + columns[None, :], total, mask)
