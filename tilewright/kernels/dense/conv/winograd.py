"""Winograd's F(2x2, 3x3): a square of 2 x 2 outputs from 16 products, where the direct sum takes 36.

Along one axis, the sources d0..d3 and the taps g0..g2 give the outputs m0 + m1 + m2 and m1 - m2 + m3, with

    m0 = (d0 - d2) g0    m1 = (d1 + d2) (g0 + g1 + g2) / 2    m2 = (d2 - d1) (g0 - g1 + g2) / 2    m3 = (d3 - d1) g2

The number of m is a point. Each pair of points, one down and one across, is a matrix product over the channels.
The planner takes the squares in chunks, so that their values at the points stay in cache between the launches.

The differences turn an infinity into NaN, so the last kernel reports whether all its results were finite.
A source that meets a weight of zero leaves a trace of rounding, which would break a masked layer's causality, so the
first kernel reports whether every tap is in use. The direct kernel serves where either is not so.
"""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.dense.conv.geometry import OutLayout, WeightLayout, Window
from tilewright.kernels.dense.gemm import multiply
from tilewright.kernels.shared import math
from tilewright.kernels.shared.epilogue import Epilogue, activate_and_store
from tilewright.kernels.shared.repack import transpose_into
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import cdiv, index_type
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

_POINTS = 16
# The transforms magnify a product's rounding. With longer sums the error can pass twice PyTorch's.
_multiply = partial(multiply, precision="conv", longest_step=64)
# The squares of one program.
_SPAN = tl.constexpr(8)
# A thread's share of a chunk, in float32 values.
_CACHED_VALUES = 2**19


class Chunk(NamedTuple):
    """`count` squares from `first` on. An image has `rows` by `columns` of them."""

    first: int
    count: int
    rows: int
    columns: int


class Pixels(NamedTuple):
    """The size of dense channels-last images, and where the first square's pixels start."""

    height: int
    width: int
    top: int = 0
    left: int = 0


@triton.jit
def _locate(number, chunk):
    """The image and the first output pixel of a square, as tiles of one element."""
    square = chunk.first + number + tl.arange(0, 1)
    line = square // chunk.columns
    image = line // chunk.rows
    return image, 2 * (line - image * chunk.rows), 2 * (square - line * chunk.columns)


@triton.jit
def _along_axis(d):
    """From four sources to the points, or from the gradients of two outputs to theirs."""
    if len(d) == 4:
        points = d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]
    else:
        points = d[0], d[0] + d[1], d[0] - d[1], d[1]
    return points


@triton.jit(do_not_specialize=["chunk", "pixels"])
def to_points_kernel(
    x_ptr, out_ptr, chunk, pixels, channels, SIDE: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr
):
    """From SIDE x SIDE pixels for each square to a contiguous (4, 4, squares, channels)."""
    first, each = tl.program_id(0).to(INDEX) * _SPAN, tl.cast(chunk.count, INDEX) * channels
    for number in range(first, tl.minimum(first + _SPAN, chunk.count)):
        image, i, j = _locate(number, chunk)
        for start in range(0, channels, BLOCK):
            offs, lines = start + tl.arange(0, BLOCK).to(INDEX), ()
            for row in tl.static_range(SIDE):
                h, line = i + pixels.top + row, ()
                length = tl.where(math.is_within(h, pixels.height), pixels.width, 0)
                for column in tl.static_range(SIDE):
                    w = j + pixels.left + column
                    ptrs = x_ptr + ((image * pixels.height + h) * pixels.width + w) * channels + offs
                    line += (tl.load(ptrs, math.is_within(w, length) & (offs < channels), other=0),)
                lines += (_along_axis(line),)
            for point_w in tl.static_range(4):
                upright = ()
                for row in tl.static_range(SIDE):
                    upright += (lines[row][point_w],)
                points = _along_axis(upright)
                for point_h in tl.static_range(4):
                    ptrs = out_ptr + (4 * point_h + point_w) * each + number * channels + offs
                    tl.store(ptrs, points[point_h], offs < channels)


@triton.jit
def _at_outputs(m0, m1, m2, m3):
    return m0 + m1 + m2, m1 - m2 + m3


@triton.jit
def _is_finite(x):
    total = tl.sum(x)
    return total - total == 0


@triton.jit(do_not_specialize=["chunk", "pixels", "layout"])
def from_points_kernel(
    points_ptr, bias_ptr, out_ptr, pre_ptr, finite_ptr, chunk, pixels, layout, channels,
    ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    first, each = tl.program_id(0).to(INDEX) * _SPAN, tl.cast(chunk.count, INDEX) * channels
    checksum = tl.zeros((BLOCK,), tl.float32)
    for number in range(first, tl.minimum(first + _SPAN, chunk.count)):
        image, i, j = _locate(number, chunk)
        for start in range(0, channels, BLOCK):
            offs, lines = start + tl.arange(0, BLOCK).to(INDEX), ()
            for point_h in tl.static_range(4):
                ptrs, line = points_ptr + 4 * point_h * each + number * channels + offs, ()
                for point_w in tl.static_range(4):
                    line += (tl.load(ptrs + point_w * each, offs < channels, other=0),)
                lines += (_at_outputs(*line),)
            for column in tl.static_range(2):
                results = _at_outputs(lines[0][column], lines[1][column], lines[2][column], lines[3][column])
                checksum += results[0] + results[1]
                for row in tl.static_range(2):
                    h, w, result = i + row, j + column, results[row]
                    if bias_ptr is not None:
                        result += tl.load(bias_ptr + offs, offs < channels, other=0).to(tl.float32)
                    offsets = layout.start + image * layout.image + h * layout.row + w * layout.column + offs
                    mask = (h < pixels.height) & (w < pixels.width) & (offs < channels)
                    activate_and_store(result, out_ptr, pre_ptr, offsets, mask, ACTIVATION, PARAMETER)
    tl.store(finite_ptr + (chunk.first + first) // _SPAN, _is_finite(checksum))


@triton.jit
def _at_points(g0, g1, g2):
    return g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2


@triton.jit
def winograd_weights_kernel(
    w_ptr, out_ptr, unmasked_ptr, layout, depth, width, INDEX: tl.constexpr, BLOCK: tl.constexpr
):
    """A program takes one source channel. Output channels are contiguous."""
    source, sizes = tl.program_id(0).to(INDEX), (tl.zeros((BLOCK,), tl.float32),) * 9
    for start in range(0, width, BLOCK):
        offs = start + tl.arange(0, BLOCK).to(INDEX)
        lines, larger = (), ()
        for row in tl.static_range(3):
            ptrs, taps = w_ptr + layout.start + row * layout.tap_row + source * layout.source_channel + offs, ()
            for column in tl.static_range(3):
                taps += (tl.load(ptrs + column * layout.tap_column, offs < width, other=0),)
                larger += (sizes[3 * row + column] + tl.abs(taps[column]),)
            lines += (_at_points(*taps),)
        sizes = larger
        for point_w in tl.static_range(4):
            points = _at_points(lines[0][point_w], lines[1][point_w], lines[2][point_w])
            for point_h in tl.static_range(4):
                first = ((4 * point_h + point_w) * tl.cast(depth, INDEX) + source) * width
                tl.store(out_ptr + first + offs, points[point_h], offs < width)
    is_unmasked = tl.sum(sizes[0]) > 0
    for tap in tl.static_range(1, 9):
        is_unmasked &= tl.sum(sizes[tap]) > 0
    tl.store(unmasked_ptr + source, is_unmasked)


@triton.jit
def _at_taps(m0, m1, m2, m3):
    return m0 + (m1 + m2) * 0.5, (m1 - m2) * 0.5, m3 + (m1 + m2) * 0.5


@triton.jit(do_not_specialize=["splits"])
def winograd_taps_kernel(
    partials_ptr, out_ptr, finite_ptr, depth, width, splits, INDEX: tl.constexpr, BLOCK: tl.constexpr
):
    """Sums the splits, and goes from points to taps. A program writes one output channel's (3, 3, depth)."""
    channel, each = tl.program_id(0).to(INDEX), tl.cast(depth, INDEX) * width
    checksum = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, depth, BLOCK):
        offs = start + tl.arange(0, BLOCK).to(INDEX)
        sums = (tl.zeros((BLOCK,), tl.float32),) * 16
        for split in range(splits):
            ptrs, added = partials_ptr + split * 16 * each + channel * depth + offs, ()
            for point in tl.static_range(16):
                added += (sums[point] + tl.load(ptrs + point * each, offs < depth, other=0),)
            sums = added
        lines = ()
        for row in tl.static_range(4):
            lines += (_at_taps(sums[4 * row], sums[4 * row + 1], sums[4 * row + 2], sums[4 * row + 3]),)
        for column in tl.static_range(3):
            taps = _at_taps(lines[0][column], lines[1][column], lines[2][column], lines[3][column])
            for row in tl.static_range(3):
                tl.store(out_ptr + (channel * 9 + row * 3 + column) * depth + offs, taps[row], offs < depth)
                checksum += taps[row]
    tl.store(finite_ptr + channel, _is_finite(checksum))


class Method(NamedTuple):
    """`chunk` is about how many squares are taken at once."""

    uses_winograd: bool
    chunk: int


@TileChoice
def method(target: Target, squares: int, pixels: int, depth: int, width: int) -> Method:
    """Transforms cost as much as they save if channels are few, or if the weights outnumber the pixels."""
    fewer = min(depth, width)
    pays = fewer >= 64 and squares >= max(128, fewer // 2) and pixels >= 3 * squares
    # A chunk must also outweigh the weights that it reads, or the part of their gradient that it writes.
    chunk = max(target.processors * _CACHED_VALUES // (_POINTS * (depth + width)), 4 * fewer)
    # A GPU would rather use its tensor cores, and a plan there must not read back whether all was finite.
    return Method(target.is_cpu and pays, chunk)


def _method_for(target: Target, x: Spec, window: Window, width: int) -> tuple[Method, Chunk]:
    """The second is all the squares."""
    height, length = window.down.positions, window.across.positions
    rows, columns = cdiv(height, 2), cdiv(length, 2)
    whole = Chunk(0, len(x) * rows * columns, rows, columns)
    return method(target, whole.count, len(x) * height * length, x.shape[1], width), whole


def suits(target: Target, x: Spec, window: Window, groups: int, width: int) -> bool:
    is_plain_3x3 = groups == 1 and [(each.taps, each.stride, each.dilation) for each in window.axes] == [(3, 1, 1)] * 2
    return x.dtype == torch.float32 and is_plain_3x3 and _method_for(target, x, window, width)[0].uses_winograd


def _chunks(target: Target, x: Spec, window: Window, width: int) -> list[Chunk]:
    chosen, whole = _method_for(target, x, window, width)
    size = cdiv(whole.count, cdiv(whole.count, chosen.chunk) * _SPAN.value) * _SPAN.value
    return [whole._replace(first=first, count=min(size, whole.count - first)) for first in range(0, whole.count, size)]


def _at_points_of(plan: Plan, x: Spec, chunk: Chunk, pixels: Pixels, side: int) -> Spec:
    points = plan.empty((_POINTS, chunk.count, x.shape[1]), x.dtype)
    plan.launch(
        to_points_kernel, (cdiv(chunk.count, _SPAN.value),),
        x_ptr=x, out_ptr=points, chunk=chunk, pixels=pixels, channels=x.shape[1],
        SIDE=side, INDEX=index_type(x, points), BLOCK=plan.target.lanes,
    )  # fmt: skip
    return points


def _sources(window: Window) -> Pixels:
    return Pixels(window.down.size, window.across.size, window.down.start, window.across.start)


def _outputs(window: Window) -> Pixels:
    return Pixels(window.down.positions, window.across.positions)


def factors_of(plan: Plan, weight: Spec, weights: WeightLayout, depth: int, width: int) -> tuple[Spec, Spec]:
    """A channels-last weight at the points, and flags that are all true if `convolve` may take it."""
    if weights.output_channel != 1:
        taps = weight.numel() // width
        transpose_into(plan, weight, by_source := plan.empty((taps, width), weight.dtype), 1, width, taps)
        start, tap_row, tap_column, source_channel, *_ = (stride * width for stride in weights)
        weight, weights = by_source, WeightLayout(start, tap_row, tap_column, source_channel, 1, 0)
    factors, unmasked = plan.empty((_POINTS, depth, width), weight.dtype), plan.empty((depth,), torch.bool)
    plan.launch(
        winograd_weights_kernel, (depth,),
        w_ptr=weight, out_ptr=factors, unmasked_ptr=unmasked, layout=weights, depth=depth, width=width,
        INDEX=index_type(weight, factors), BLOCK=plan.target.lanes,
    )  # fmt: skip
    return factors, unmasked


@planned
def convolve(plan: Plan, x: Spec, factors: Spec, window: Window, layout: OutLayout, epilogue: Epilogue) -> Spec:
    """Returns flags, which are all true if the result is right."""
    width, lanes = factors.shape[-1], plan.target.lanes
    chunks = _chunks(plan.target, x, window, width)
    finite = plan.empty((sum(cdiv(chunk.count, _SPAN.value) for chunk in chunks),), torch.bool)
    for chunk in chunks:
        products = plan.empty((_POINTS, chunk.count, width), x.dtype)
        _multiply(plan, _at_points_of(plan, x, chunk, _sources(window), 4), factors, Epilogue(products))
        plan.launch(
            from_points_kernel, (cdiv(chunk.count, _SPAN.value),),
            points_ptr=products, bias_ptr=epilogue.bias, **epilogue.activation_arguments(), finite_ptr=finite,
            chunk=chunk, pixels=_outputs(window), layout=layout, channels=width,
            INDEX=index_type(products, epilogue.out), BLOCK=lanes,
        )  # fmt: skip
    return finite


def weight_grad(plan: Plan, grad: Spec, x: Spec, window: Window, out: Spec) -> Spec:
    """All are channels-last. Returns flags, which are all true if the result is right."""
    width, depth, _, _ = out.shape
    chunks = _chunks(plan.target, x, window, width)
    partials, finite = plan.empty((len(chunks), _POINTS, width, depth), x.dtype), plan.empty((width,), torch.bool)
    for split, chunk in enumerate(chunks):
        grads = _at_points_of(plan, grad, chunk, _outputs(window), 2)
        sources = _at_points_of(plan, x, chunk, _sources(window), 4)
        _multiply(plan, grads.mT, sources, Epilogue(partials[split]))
    plan.launch(
        winograd_taps_kernel, (width,),
        partials_ptr=partials, out_ptr=out, finite_ptr=finite, depth=depth, width=width, splits=len(chunks),
        INDEX=index_type(partials), BLOCK=plan.target.lanes,
    )  # fmt: skip
    return finite
