"""Which source pixels and which taps each output pixel of a convolution reads, and where they lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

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


class WeightLayout(NamedTuple):
    """A start and strides, counted in elements."""

    start: int
    tap_row: int
    tap_column: int
    source_channel: int
    output_channel: int
    group: int

    def of_phase(self, down: Phase, across: Phase) -> WeightLayout:
        """The same data, seen as the weights of one phase of the input gradient."""
        return self._replace(
            start=down.first_tap * self.tap_row + across.first_tap * self.tap_column,
            tap_row=down.tap_step * self.tap_row,
            tap_column=across.tap_step * self.tap_column,
            source_channel=self.output_channel,
            output_channel=self.source_channel,
        )


class OutLayout(NamedTuple):
    """Where a window's positions lie in a channels-last output: a start and strides."""

    start: int
    image: int
    row: int
    column: int


def output_length(padded: int, taps: int, stride: int, dilation: int) -> int:
    return (padded - dilation * (taps - 1) - 1) // stride + 1


def window(
    image: Sequence[int], kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Window:
    """`image` and `kernel` end in a height and a width. `padding` is top, bottom, left, right."""

    def axis(number: int) -> Axis:
        size, taps, before, after = image[number - 2], kernel[number - 2], padding[2 * number], padding[2 * number + 1]
        positions = output_length(size + before + after, taps, stride[number], dilation[number])
        return Axis.of(size, positions, taps, stride[number], -before, dilation[number])

    return Window(axis(0), axis(1))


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
