"""Which source pixels and which taps each output pixel of a convolution reads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.kernels.sizes import cdiv


class Axis(NamedTuple):
    """Position i and tap t read the source, which is `size` long, at `i * stride + start + t * dilation`."""

    size: int
    positions: int
    taps: int
    stride: int
    start: int
    dilation: int


class Phase(NamedTuple):
    """The input gradient at `offset`, `offset + stride` and so on. Its tap t is tap `first_tap + t * tap_step`."""

    axis: Axis
    offset: int
    first_tap: int
    tap_step: int


Window = tuple[Axis, Axis]


def window(
    image: Sequence[int], kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> Window:
    """`image` and `kernel` end in a height and a width. `padding` is top, bottom, left, right."""

    def axis(number: int) -> Axis:
        size, taps, before, after = image[number - 2], kernel[number - 2], padding[2 * number], padding[2 * number + 1]
        positions = (size + before + after - dilation[number] * (taps - 1) - 1) // stride[number] + 1
        return Axis(size, positions, taps, stride[number], -before, dilation[number])

    return axis(0), axis(1)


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
        axis = Axis(forward.positions, positions, len(taps), 1, start, forward.dilation // common)
        found.append(Phase(axis, offset, last, -(forward.stride // common)))
    return found
