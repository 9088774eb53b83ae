"""Convolution with one channel to a group, which leaves nothing for a dot to sum over.

A tile is a stretch of one line of output pixels by some channels. TAPS neighbouring taps of a line are unrolled,
so that their products are summed in registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.dense.conv.geometry import OutLayout, WeightLayout, Window
from tilewright.kernels.shared import math
from tilewright.kernels.shared.dot import share_of_steps, zeros_for
from tilewright.kernels.shared.epilogue import Epilogue, activate_and_store, finish_splits
from tilewright.kernels.shared.repack import transpose_into
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv, index_type, multiples_of_8, power_of_two
from tilewright.kernels.tiling.space import plane, powers
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

_MOST_UNROLLED_TAPS = 7
# `taps` must divide the window's, and the default `splits` keep sums short, so neither is tuned.
_SIDES = {"pixels": powers(2, 256), "channels": powers(8, 256)}


@triton.jit
def _source_line(x_ptr, window, channels, line, tap_h):
    """Where a tap's source line starts, and whether it is in the image and not its padding."""
    h = line % window.down.positions * window.down.stride + window.down.start + tap_h * window.down.dilation
    inside = (h >= 0) & (h < window.down.size)
    source_line = line // window.down.positions * window.down.size + h * inside
    return x_ptr + source_line * window.across.size * channels, inside


@triton.jit
def _load_tap(line_ptr, window, channels, offs_j, offs_c, tap_w):
    w = offs_j * window.across.stride + (window.across.start + tap_w * window.across.dilation)
    inside = (w >= 0) & (w < window.across.size)
    offsets = (tl.where(inside, w, 0) * channels)[:, None] + offs_c[None, :]
    return math.widen(tl.load(line_ptr + offsets, inside[:, None] & (offs_c < channels)[None, :], other=0))


@triton.jit
def depthwise_kernel(
    x_ptr, w_ptr, bias_ptr, out_ptr, pre_ptr, window, w_layout, out_layout, channels,
    ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr, TAPS: tl.constexpr, MULTIPLES_OF_8: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_J: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """The weight's channels are contiguous, so `w_layout` is only a start and the strides of the taps."""
    if MULTIPLES_OF_8 is not None:
        (channels,) = math.assume_multiples_of_8((channels,), MULTIPLES_OF_8, 0)
        w_layout = math.assume_multiples_of_8(w_layout, MULTIPLES_OF_8, 1)
        out_layout = math.assume_multiples_of_8(out_layout, MULTIPLES_OF_8, 4)
    w_start, stride_wh, stride_ww = w_layout
    out_start, stride_image, stride_row, stride_column = out_layout
    tiles_j, tiles_c = math.cdiv(window.across.positions, BLOCK_J), math.cdiv(channels, BLOCK_C)
    program = tl.program_id(0).to(INDEX)
    offs_c = program % tiles_c * BLOCK_C + tl.arange(0, BLOCK_C)
    offs_j = program // tiles_c % tiles_j * BLOCK_J + tl.arange(0, BLOCK_J)
    line, in_c = program // (tiles_c * tiles_j), offs_c < channels
    # Pixels past the line's end repeat its last one, which is cheaper to read than a masked one.
    read_j = tl.minimum(offs_j, window.across.positions - 1)
    acc = zeros_for(x_ptr.dtype.element_ty, BLOCK_J, BLOCK_C)
    for tap_h in range(window.down.taps):
        line_ptr, inside = _source_line(x_ptr, window, channels, line, tap_h)
        for first_tap in range(0, window.across.taps * inside, TAPS):
            for tap in tl.static_range(TAPS):
                tap_w = first_tap + tap
                weights = tl.load(w_ptr + w_start + tap_h * stride_wh + tap_w * stride_ww + offs_c, in_c, other=0)
                acc += _load_tap(line_ptr, window, channels, read_j, offs_c, tap_w) * math.widen(weights)[None, :]
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_c, in_c, other=0).to(acc.dtype)[None, :]
    start = out_start + line // window.down.positions * stride_image + line % window.down.positions * stride_row
    offsets = start + offs_j[:, None] * stride_column + offs_c[None, :]
    mask = (offs_j < window.across.positions)[:, None] & in_c[None, :]
    activate_and_store(acc, out_ptr, pre_ptr, offsets, mask, ACTIVATION, PARAMETER)


@triton.jit(do_not_specialize=["lines"])
def depthwise_weight_grad_kernel(
    x_ptr, grad_ptr, out_ptr, window, lines, channels, splits,
    TAPS: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, INDEX: tl.constexpr, BLOCK_J: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """The output is a contiguous (splits, tap rows, tap columns, channels)."""
    if MULTIPLES_OF_8 is not None:
        (channels,) = math.assume_multiples_of_8((channels,), MULTIPLES_OF_8, 0)
    taps, tiles_c = window.down.taps * window.across.taps, math.cdiv(channels, BLOCK_C)
    program = tl.program_id(0).to(INDEX)
    first_tap, program = program % (taps // TAPS) * TAPS, program // (taps // TAPS)
    offs_c, split = program % tiles_c * BLOCK_C + tl.arange(0, BLOCK_C), program // tiles_c
    sums = (zeros_for(x_ptr.dtype.element_ty, BLOCK_J, BLOCK_C),) * TAPS
    first, stop = share_of_steps(lines, split, splits)
    for line in range(first, stop):
        line_ptr, inside = _source_line(x_ptr, window, channels, line, first_tap // window.across.taps)
        for first_j in range(0, window.across.positions * inside, BLOCK_J):
            offs_j = first_j + tl.arange(0, BLOCK_J)
            in_j = (offs_j < window.across.positions)[:, None]
            grad_ptrs = grad_ptr + (line * window.across.positions + offs_j[:, None]) * channels + offs_c[None, :]
            grads = math.widen(tl.load(grad_ptrs, in_j & (offs_c < channels)[None, :], other=0))
            # Past the line's end the source is masked too, as 0 times an infinity there would be NaN.
            read_j = tl.where(offs_j < window.across.positions, offs_j, window.across.size - window.across.start)
            updated = ()
            for tap in tl.static_range(TAPS):
                x = _load_tap(line_ptr, window, channels, read_j, offs_c, first_tap % window.across.taps + tap)
                updated += (sums[tap] + x * grads,)
            sums = updated
    for tap in tl.static_range(TAPS):
        tap_ptr = out_ptr + (split * taps + first_tap + tap) * channels
        tl.store(tap_ptr + offs_c, tl.sum(sums[tap], 0), offs_c < channels)


class DepthwiseTile(NamedTuple):
    pixels: int
    channels: int
    taps: int
    splits: int = 1


@tunable(plane(_SIDES, exact=["channels", "taps"]))
def depthwise(target: Target, width: int, channels: int, taps: int) -> DepthwiseTile:
    """`width` and `taps` count along one line."""
    # A CPU copies a row of channels that is partly masked, and reads a whole one in place.
    across = min(channels & -channels, 128) if target.is_cpu and channels % 16 == 0 else power_of_two(channels, 16, 64)
    return DepthwiseTile(power_of_two(width, 8, 2048 // across), across, taps if 0 < taps <= _MOST_UNROLLED_TAPS else 1)


@tunable(plane(_SIDES, exact=["channels", "rows", "taps"]))
def depthwise_weight_grad(target: Target, lines: int, width: int, channels: int, rows: int, taps: int) -> DepthwiseTile:
    tile = depthwise(target, width, channels, taps)
    tile = tile._replace(pixels=min(tile.pixels, (2048 if target.is_amd else 1024) // tile.channels))
    programs = rows * taps // tile.taps * cdiv(channels, tile.channels)
    # Short sums round little, and the programs that share a split's lines find them in cache.
    splits = max(cdiv(4 * target.processors, programs), lines * width * channels // 2**16)
    return tile._replace(splits=max(1, min(splits, lines // 8)))


def convolve(
    plan: Plan, x: Spec, by_tap: Spec, weights: WeightLayout, window: Window, layout: OutLayout, epilogue: Epilogue
) -> None:
    (images, channels, _, _), (down, across) = x.shape, window
    tile = depthwise(plan.target, across.positions, channels, across.taps)
    w_layout = weights.start, weights.tap_row, weights.tap_column
    plan.launch(
        depthwise_kernel,
        (images * down.positions * cdiv(across.positions, tile.pixels) * cdiv(channels, tile.channels),),
        x_ptr=x, w_ptr=by_tap, bias_ptr=epilogue.bias, **epilogue.activation_arguments(),
        window=window, w_layout=w_layout, out_layout=layout, channels=channels,
        MULTIPLES_OF_8=multiples_of_8(plan.target, channels, *w_layout, *layout),
        INDEX=index_type(x, by_tap, epilogue.out), TAPS=tile.taps, BLOCK_J=tile.pixels, BLOCK_C=tile.channels,
    )  # fmt: skip


def weight_grad(plan: Plan, grad: Spec, x: Spec, window: Window, out: Spec) -> None:
    (images, channels, _, _), (down, across) = x.shape, window
    lines, taps = images * down.positions, down.taps * across.taps
    tile = depthwise_weight_grad(plan.target, lines, across.positions, channels, down.taps, across.taps)
    partials = plan.empty((1, tile.splits, taps, channels), accumulator_dtype(x.dtype))
    plan.launch(
        depthwise_weight_grad_kernel, (tile.splits * taps // tile.taps * cdiv(channels, tile.channels),),
        x_ptr=x, grad_ptr=grad, out_ptr=partials, window=window, lines=lines, channels=channels, splits=tile.splits,
        MULTIPLES_OF_8=multiples_of_8(plan.target, channels),
        INDEX=index_type(x, grad, partials), TAPS=tile.taps, BLOCK_J=tile.pixels, BLOCK_C=tile.channels,
    )  # fmt: skip
    by_tap = plan.empty((taps, channels), out.dtype)
    finish_splits(plan, partials, Epilogue(by_tap))
    transpose_into(plan, by_tap, out, 1, taps, channels)
