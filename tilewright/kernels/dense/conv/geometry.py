"""Which source pixels and which taps each output pixel of a convolution reads, and where they lie.

A volume is a stack of slices, and its tensors are viewed as images whose slices lie one below the other.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import triton
import triton.language as tl  # noqa: F401  The interpreter refuses a kernel whose module lacks it.

from tilewright.kernels.tiling.sizes import cdiv


class Axis(NamedTuple):
    """Position i and tap t read the source, which is `size` long, at `i * stride + start + t * dilation`.

    `bound` is the size again if some read falls outside the source, and None if none needs checking.
    """

    size: int
    positions: int
    taps: int
    stride: int
    start: int
    dilation: int
    bound: int | None

    @classmethod
    def of(cls, size: int, positions: int, taps: int, stride: int, start: int, dilation: int) -> Axis:
        inside = start >= 0 and (positions - 1) * stride + start + (taps - 1) * dilation < size
        return cls(size, positions, taps, stride, start, dilation, None if inside else size)


class Phase(NamedTuple):
    """The input gradient at `offset`, `offset + stride` and so on. Its tap t is tap `first_tap + t * tap_step`."""

    axis: Axis
    offset: int
    first_tap: int
    tap_step: int


class Window(NamedTuple):
    """The forward pass and each phase of the input gradient differ only in their windows and layouts."""

    down: Axis
    across: Axis
    deep: Axis | None = None

    @classmethod
    def of(cls, axes: Sequence[Axis]) -> Window:
        """From axes in a tensor's order."""
        # Slices are always checked. Triton 3.6 could not ask whether there are any, if their tuple held a None.
        return cls(axes[-2], axes[-1], axes[0]._replace(bound=axes[0].size) if len(axes) == 3 else None)

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self.down, self.across) if self.deep is None else (self.deep, self.down, self.across)

    @property
    def tap_lines(self) -> int:
        return math.prod(axis.taps for axis in self.axes[:-1])

    @property
    def lines(self) -> int:
        """Of one sample's output."""
        return math.prod(axis.positions for axis in self.axes[:-1])


class WeightLayout(NamedTuple):
    """A start and strides, counted in elements."""

    start: int
    tap_row: int
    tap_column: int
    source_channel: int
    output_channel: int
    group: int
    tap_slice: int = 0

    def of_phase(self, phase: Sequence[Phase]) -> WeightLayout:
        """The same data, seen as the weights of one phase of the input gradient."""
        strides = list(zip(("tap_column", "tap_row", "tap_slice"), reversed(phase), strict=False))
        return self._replace(
            start=sum(along.first_tap * getattr(self, name) for name, along in strides),
            source_channel=self.output_channel,
            output_channel=self.source_channel,
            **{name: along.tap_step * getattr(self, name) for name, along in strides},
        )


class OutLayout(NamedTuple):
    """Where a window's positions lie in a channels-last output: a start and strides."""

    start: int
    image: int
    row: int
    column: int
    slice: int = 0

    @classmethod
    def of(cls, channels: int, sizes: Sequence[int], offsets: Sequence[int], steps: Sequence[int]) -> OutLayout:
        """Along each axis of a dense output, the positions start at an offset and are a step apart."""
        strides = [channels * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
        *deep, row, column = (stride * step for stride, step in zip(strides, steps, strict=True))
        start = sum(stride * offset for stride, offset in zip(strides, offsets, strict=True))
        return cls(start, channels * math.prod(sizes), row, column, *deep)


def output_length(padded: int, taps: int, stride: int, dilation: int) -> int:
    return (padded - dilation * (taps - 1) - 1) // stride + 1


def window(
    image: Sequence[int], kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Window:
    """`image` and `kernel` are whole shapes. `padding` has a pair for each axis: before and after."""
    axes = []
    for number, (size, taps) in enumerate(zip(image[2:], kernel[2:], strict=True)):
        before, after = padding[2 * number : 2 * number + 2]
        positions = output_length(size + before + after, taps, stride[number], dilation[number])
        axes.append(Axis.of(size, positions, taps, stride[number], -before, dilation[number]))
    return Window.of(axes)


def phases(forward: Axis) -> list[Phase]:
    """The input gradient along one axis, as convolutions of stride 1 over the output gradient.

    Inputs that are a stride apart were read by the same taps. Those are taken last to first, so that the source
    coordinate rises with them.
    """
    common = math.gcd(forward.stride, forward.dilation)
    found = []
    for offset in range(min(forward.stride, forward.size)):
        reach = offset - forward.start
        taps = [tap for tap in range(forward.taps) if (reach - tap * forward.dilation) % forward.stride == 0]
        last = taps[-1] if taps else 0
        start = (reach - last * forward.dilation) // forward.stride
        positions = cdiv(forward.size - offset, forward.stride)
        axis = Axis.of(forward.positions, positions, len(taps), 1, start, forward.dilation // common)
        found.append(Phase(axis, offset, last, -(forward.stride // common)))
    return found


@triton.jit
def locate_line(line, window):
    """The sample, the slice and the row of a line of the output. An image's slice is 0."""
    image = line // window.down.positions
    sample, d = image, 0
    if window.deep is not None:
        sample = image // window.deep.positions
        d = image - sample * window.deep.positions
    return sample, d, line - image * window.down.positions


@triton.jit
def locate_tap_line(line, window):
    """The slice and the row of a line of taps."""
    tap_d, tap_h = 0, line
    if window.deep is not None:
        tap_d, tap_h = line // window.down.taps, line % window.down.taps
    return tap_d, tap_h
