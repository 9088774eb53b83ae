"""Where pooling windows lie, for planners and then for kernels."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared.math import divide
from tilewright.kernels.tiling.sizes import cdiv


class Axis(NamedTuple):
    """The windows along the depth, the height or the width.

    `taps` is the most elements that a window reads, and `overlap` the most windows that span one element.
    """

    size: int
    pooled: int
    taps: int
    stride: int
    padding: int
    dilation: int
    overlap: int


class Windows(NamedTuple):
    """Adaptive windows divide an axis as evenly as they can, and have no stride or padding."""

    height: Axis
    width: Axis
    depth: Axis | None = None
    adaptive: bool = False

    @property
    def rank(self) -> int:
        """Of a batch."""
        return 4 if self.depth is None else 5


class Sliding(NamedTuple):
    """The arguments of torch's pooling. All but the last have a number for each axis of an image or a volume."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    ceil_mode: bool

    def pooled(self, sizes: Sequence[int]) -> list[int]:
        """The result's sizes along those axes. `sizes` ends in the input's, which may be symbolic."""
        return [self._count(sizes[axis], axis) for axis in range(-len(self.kernel), 0)]

    def _count(self, size: int, axis: int) -> int:
        stride, padding = self.stride[axis], self.padding[axis]
        room = size + 2 * padding - self.dilation[axis] * (self.kernel[axis] - 1) - 1
        if not self.ceil_mode:
            return room // stride + 1
        # No window starts in the padding at the far end.
        count = (room + stride - 1) // stride + 1
        return count - 1 if (count - 1) * stride >= size + padding else count

    def windows(self, sizes: Sequence[int]) -> Windows:
        axes = zip(sizes[-len(self.kernel) :], self.pooled(sizes), *self[:4], strict=True)
        *deep, height, width = (
            Axis(size, pooled, taps, stride, padding, dilation, overlap=dilation * (taps - 1) // stride + 1)
            for size, pooled, taps, stride, padding, dilation in axes
        )
        return Windows(height, width, deep[0] if deep else None)


def adaptive_windows(sizes: Sequence[int], pooled: Sequence[int]) -> Windows:
    if not any(size % count for size, count in zip(sizes, pooled, strict=True)):
        kernel = sizes[0] // pooled[0], sizes[1] // pooled[1]
        return Sliding(kernel, kernel, (0, 0), (1, 1), False).windows(sizes)
    height, width = (
        Axis(size, count, _most_spanned(size, count), 0, 0, 1, _most_spanned(count, size))
        for size, count in zip(sizes, pooled, strict=True)
    )
    return Windows(height, width, adaptive=True)


def _most_spanned(cells: int, parts: int) -> int:
    """The most cells that one of several equal parts touches. A part starts a multiple of gcd / parts into a cell."""
    return cdiv(parts - math.gcd(cells, parts) + cells, parts)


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
def averaged(total, od, oh, ow, depth, height, width, divisor, ADAPTIVE: tl.constexpr, COUNT_PADDING: tl.constexpr):
    """Divided by `divisor`, or if that is None by the window's size."""
    if divisor is None:
        lines = _counted(oh, height, ADAPTIVE, COUNT_PADDING)
        if depth is not None:
            lines *= _counted(od, depth, ADAPTIVE, COUNT_PADDING)
        divisor = lines * _counted(ow, width, ADAPTIVE, COUNT_PADDING)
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
