"""Nearest and linear resampling, and their transposes, which are the gradients.

Either way, a position of the result sums a run of neighbours along each axis of the source. A first launch lists each
position's run and its weights.
"""

from collections.abc import Sequence
from math import ceil
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.dense.pixels import Ncdhw, coordinates, offsets
from tilewright.kernels.shared.layout import memory_format
from tilewright.kernels.shared.math import widen
from tilewright.kernels.shared.repack import in_format, repack
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv, index_type, power_of_two
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

_LISTED_AT_ONCE = 128
_FEWEST_PLANES_ACROSS = 8


class Stretch(NamedTuple):
    """Along one axis, output `i` lies at `(i + before) * step - after` among the inputs."""

    inputs: int
    outputs: int
    step: float
    before: float
    after: float
    is_linear: bool


class Runs(NamedTuple):
    """For each of `length` positions. `weights` is (most neighbours, length), or None if all are 1."""

    first: Any
    count: Any
    weights: Any
    length: int


@triton.jit
def _neighbours(output, inputs, step, before, after, LINEAR: tl.constexpr):
    """The first and the last input that an output reads, and the share of the second of two."""
    place = (output.to(tl.float64) + before) * step - after
    if LINEAR:
        place = tl.maximum(place, 0.0)
    else:
        # PyTorch's rounding decides which input is nearest.
        place = place.to(tl.float32).to(tl.float64)
    low = tl.minimum(place.to(tl.int64), inputs - 1)
    high = tl.minimum(low + 1, inputs - 1) if LINEAR else low
    return low, high, tl.where(high > low, place - low.to(tl.float64), 0.0)


@triton.jit(do_not_specialize=["runs", "inputs", "outputs", "most", "halvings"])
def list_runs_kernel(
    runs, inputs, outputs, most, halvings, step: tl.float64, before: tl.float64, after: tl.float64,
    LINEAR: tl.constexpr, TRANSPOSED: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    step, before, after = tl.full((), step, tl.float64), tl.full((), before, tl.float64), tl.full((), after, tl.float64)
    if TRANSPOSED:
        # Count the outputs that end before this input, and those that start no later, a bit at a time.
        first, stop = tl.zeros_like(positions), tl.zeros_like(positions)
        for halving in range(halvings):
            jump = tl.full((), 1, tl.int64) << (halvings - 1 - halving)
            ends = _neighbours(first + jump - 1, inputs, step, before, after, LINEAR)[1]
            starts = _neighbours(stop + jump - 1, inputs, step, before, after, LINEAR)[0]
            first += tl.where((first + jump <= outputs) & (ends < positions), jump, 0)
            stop += tl.where((stop + jump <= outputs) & (starts <= positions), jump, 0)
    else:
        first, stop = _neighbours(positions, inputs, step, before, after, LINEAR)[:2]
        stop += 1
    exists = positions < runs.length
    tl.store(runs.first + positions, first, exists)
    tl.store(runs.count + positions, tl.minimum(stop - first, most), exists)
    if LINEAR:
        for tap in range(most):
            output, input = (first + tap, positions) if TRANSPOSED else (positions, first + tap)
            low, _, share = _neighbours(output, inputs, step, before, after, LINEAR)
            weights_ptr = runs.weights + tl.cast(tap, tl.int64) * runs.length
            tl.store(weights_ptr + positions, tl.where(input == low, 1 - share, share), exists)


@triton.jit
def _run_of(runs, position):
    """Masked positions get the last one's run."""
    position = tl.minimum(position, runs.length - 1)
    return position, tl.load(runs.first + position), tl.load(runs.count + position)


@triton.jit
def _weighted(x, runs, position, tap):
    if runs.weights is not None:
        x *= tl.load(runs.weights + tap * runs.length + position)
    return x


@triton.jit
def _resample_line(x_ptr, strides, n, c, d, h, w, mask, across, zero, TAPS: tl.constexpr):
    w, left, columns = _run_of(across, w)
    line = zero
    if TAPS is None:
        for j in range(tl.max(columns)):
            x = tl.load(x_ptr + offsets(strides, n, c, d, h, left + j), mask & (j < columns), 0)
            line += _weighted(widen(x), across, w, j)
    else:
        for j in tl.static_range(TAPS):
            x = tl.load(x_ptr + offsets(strides, n, c, d, h, left + j), mask if j == 0 else mask & (j < columns), 0)
            line = _weighted(widen(x), across, w, j) if j == 0 else line + _weighted(widen(x), across, w, j)
    return line


@triton.jit
def _resample_slice(x_ptr, strides, n, c, d, h, w, mask, down, across, zero, TAPS: tl.constexpr):
    h, top, rows = _run_of(down, h)
    total = zero
    if TAPS is None:
        for i in range(tl.max(rows)):
            line = _resample_line(x_ptr, strides, n, c, d, top + i, w, mask & (i < rows), across, zero, TAPS)
            total += _weighted(line, down, h, i)
    else:
        for i in tl.static_range(TAPS):
            line = _resample_line(x_ptr, strides, n, c, d, top + i, w, mask & (i < rows), across, zero, TAPS)
            total = _weighted(line, down, h, i) if i == 0 else total + _weighted(line, down, h, i)
    return total


@triton.jit
def resample_kernel(
    x_ptr, y_ptr, shape, x_strides, y_strides, deep, down, across, TAPS: tl.constexpr,
    CHANNELS_LAST: tl.constexpr, INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    """No run is longer than TAPS, if that is given."""
    n, c, d, h, w, mask = coordinates(shape, CHANNELS_LAST, BLOCK_ROWS, BLOCK_COLUMNS, INDEX)
    zero = widen(tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), x_ptr.dtype.element_ty))
    if shape.d is None:
        total = _resample_slice(x_ptr, x_strides, n, c, d, h, w, mask, down, across, zero, TAPS)
    else:
        total = zero
        _, front, slices = _run_of(deep, d)
        for k in range(tl.max(slices)):
            part = _resample_slice(
                x_ptr, x_strides, n, c, front + k, h, w, mask & (k < slices), down, across, zero, TAPS
            )
            total += _weighted(part, deep, d, k)
    tl.store(y_ptr + offsets(y_strides, n, c, d, h, w), total, mask)


class ResampleTile(NamedTuple):
    rows: int
    columns: int


@TileChoice
def resample_tile(target: Target, length: int, channels_last: bool, transposed: bool, is_double: bool) -> ResampleTile:
    """`length` counts the channels, or else the positions in a row."""
    if target.is_cpu and channels_last and length >= (target.lanes if transposed else 128):
        # Whole pixels in turn read memory in its order, and short ones keep their long sums in registers.
        return ResampleTile(1, power_of_two(length, target.lanes, 256))
    if target.is_cpu:
        columns = power_of_two(length, 16, 128)
        return ResampleTile((4096 if channels_last else 1024) // columns, columns)
    columns = power_of_two(length, 8, 128)
    return ResampleTile(4 * target.warp_size * (4 if is_double else 8) // columns, columns)


def _list_runs(plan: Plan, stretch: Stretch, transposed: bool, x: Spec, index: torch.dtype) -> Runs:
    inputs, outputs, step, before, after, is_linear = stretch
    length, most = (inputs, outputs) if transposed else (outputs, 2)
    if transposed and is_linear and step:
        # Two inputs' worth of outputs, and those that lie before the first input or past the last.
        most = min(outputs, ceil(2.5 / step) + 2 + max(0, outputs - int(inputs / step)))
    weights = plan.empty((most, length), accumulator_dtype(x.dtype)) if is_linear else None
    runs = Runs(plan.empty((length,), index), plan.empty((length,), index), weights, length)
    plan.launch(
        list_runs_kernel, (cdiv(length, _LISTED_AT_ONCE),),
        runs=runs, inputs=inputs, outputs=outputs, most=most, halvings=outputs.bit_length(),
        step=step, before=before, after=after, LINEAR=is_linear, TRANSPOSED=transposed, BLOCK=_LISTED_AT_ONCE,
    )  # fmt: skip
    return runs


def resample(plan: Plan, x: Spec, y: Spec, stretches: Sequence[Stretch], transposed: bool, channels_last: bool) -> None:
    """Of a batch of images or volumes."""
    if not y.numel():
        return
    planes = len(x) * x.shape[1]
    if plan.target.is_cpu and not channels_last and planes >= _FEWEST_PLANES_ACROSS:
        # A CPU gathers along a row an element at a time. Two transpositions cost less.
        x, y = plan.contiguous(x).view((1, planes, *x.shape[2:])), y.view((1, planes, *y.shape[2:]))
        staged = plan.empty(y.shape, y.dtype, memory_format(True, y.ndim))
        resample(plan, in_format(plan, x, True), staged, stretches, transposed, True)
        repack(plan, staged, y)
        return
    # The table of weights may be a few times as long as an axis.
    index = tl.int64 if max(*x.shape[2:], *y.shape[2:]) > 2**27 else index_type(x, y)
    index_dtype = torch.int64 if index is tl.int64 else torch.int32
    *deep, down, across = (_list_runs(plan, each, transposed, x, index_dtype) for each in stretches)
    shape = Ncdhw.of(y.shape)
    length = shape.c if channels_last else shape.w
    tile = resample_tile(plan.target, length, channels_last, transposed, x.dtype == torch.float64)
    plan.launch(
        resample_kernel, (shape.tiles(channels_last, *tile),),
        x_ptr=x, y_ptr=y, shape=shape, x_strides=Ncdhw.of(x.strides), y_strides=Ncdhw.of(y.strides),
        deep=deep[0] if deep else None, down=down, across=across,
        TAPS=None if transposed else 2 if any(each.is_linear for each in stretches) else 1,
        CHANNELS_LAST=channels_last, INDEX=index, BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns,
    )  # fmt: skip
