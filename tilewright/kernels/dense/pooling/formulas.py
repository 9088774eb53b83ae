"""Coordinates for the pooling kernels.

A tile's last axis is the one that is contiguous in the result. It is (pixels, channels) for channels-last images, and
otherwise (image rows, positions in a row). Coordinates are tiles that broadcast to that shape.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared.math import cdiv, divide


@triton.jit
def coordinates(
    shape, CHANNELS_LAST: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, INDEX: tl.constexpr
):
    """This program's n, c, h and w within `shape`, and which of them exist."""
    length = shape[1] if CHANNELS_LAST else shape[3]
    program = tl.program_id(0).to(INDEX)
    blocks = cdiv(length, BLOCK_COLUMNS)
    rows = program // blocks * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = (program % blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS))[None, :]
    if CHANNELS_LAST:
        lines = rows // shape[3]
        n = lines // shape[2]
        c, h, w = columns, (lines - n * shape[2])[:, None], (rows - lines * shape[3])[:, None]
    else:
        planes = rows // shape[2]
        n = planes // shape[1]
        c, h, w = (planes - n * shape[1])[:, None], (rows - planes * shape[2])[:, None], columns
    return n[:, None], c, h, w, (n < shape[0])[:, None] & (columns < length)


@triton.jit
def offsets(strides, n, c, h, w):
    return n * strides[0] + c * strides[1] + h * strides[2] + w * strides[3]


@triton.jit
def within(position, stop):
    return (position >= 0) & (position < stop)


@triton.jit
def window_bounds(window, axis, ADAPTIVE: tl.constexpr):
    """Where an undilated window starts and stops. Padding is included."""
    if ADAPTIVE:
        start = window * axis.size // axis.pooled
        stop = ((window + 1) * axis.size + axis.pooled - 1) // axis.pooled
    else:
        start = window * axis.stride - axis.padding
        stop = tl.minimum(start + axis.taps, axis.size + axis.padding)
    return start, stop


@triton.jit
def _counted(window, axis, ADAPTIVE: tl.constexpr, COUNT_PADDING: tl.constexpr):
    start, stop = window_bounds(window, axis, ADAPTIVE)
    if not COUNT_PADDING:
        start, stop = tl.maximum(start, 0), tl.minimum(stop, axis.size)
    # A masked window must not divide by zero.
    return tl.maximum(stop - start, 1)


@triton.jit
def averaged(total, oh, ow, height, width, divisor, ADAPTIVE: tl.constexpr, COUNT_PADDING: tl.constexpr):
    """Divided by `divisor`, or if that is None by the window's area."""
    if divisor is None:
        divisor = _counted(oh, height, ADAPTIVE, COUNT_PADDING) * _counted(ow, width, ADAPTIVE, COUNT_PADDING)
    return divide(total, tl.cast(divisor, total.dtype))


@triton.jit
def covering_windows(position, axis, ADAPTIVE: tl.constexpr):
    """The last window that starts at or before a position, and how many up to that one span it.

    Some of them may lie outside the result.
    """
    if ADAPTIVE:
        last = ((position + 1) * axis.pooled - 1) // axis.size
        count = last - position * axis.pooled // axis.size + 1
    else:
        last = (position + axis.padding) // axis.stride
        inset = position + axis.padding - last * axis.stride
        count = ((axis.taps - 1) * axis.dilation - inset + axis.stride) // axis.stride
    return last, count


@triton.jit
def covering_columns(step, phase, width, ADAPTIVE: tl.constexpr, PHASED: tl.constexpr):
    """The input columns that a tile serves, `covering_windows` of them, and a bound on the count.

    A phase is the columns that leave one remainder by the stride. Its windows are adjacent, so their gradients load
    as vectors.
    """
    if PHASED:
        w = step * width.stride + phase
        last, count = covering_windows(phase, width, ADAPTIVE)
        last, most = step + last, count
    else:
        w = step
        last, count = covering_windows(w, width, ADAPTIVE)
        most = width.overlap
    return w, last, count, most
