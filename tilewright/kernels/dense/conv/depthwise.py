"""Convolution with too few channels in a group for a dot to sum over: one, or on a CPU a few.

A strip is STRIP neighbouring output pixels of one line. Each of them has a tile of (strips, channels) to itself, so the
sums stay in registers, and a source pixel is loaded once for the TAPS unrolled taps that read it. STEP is the stride
along the line, or 1 if TAPS is.

A group of several channels takes GROUP turns. In turn r, source channel c meets output channel c ^ r. With SHARED, the
source has one channel, which all outputs read. It is then padded beforehand, and its loads need no mask.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.dense.conv.geometry import OutLayout, WeightLayout, Window, locate_line, locate_tap_line
from tilewright.kernels.shared import math
from tilewright.kernels.shared.dot import share_of_steps, zeros_for
from tilewright.kernels.shared.epilogue import Epilogue, activate_and_store, finish_splits
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv, index_type, multiples_of_8, power_of_two
from tilewright.kernels.tiling.space import plane, powers
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

_MOST_UNROLLED_TAPS, _MOST_UNROLLED_WINDOW = 7, 9
# `taps` must divide the window's, and the default `splits` keep sums short, so neither is tuned.
_SIDES = {"pixels": powers(2, 256), "channels": powers(8, 256)}


@triton.jit
def _locate(number, stop, window, STRIP: tl.constexpr):
    """The image, slice, row and first pixel of each strip, and whether it comes before `stop`."""
    per_line, wanted = math.cdiv(window.across.positions, STRIP), number < stop
    number = tl.minimum(number, stop - 1)
    line = number // per_line
    image, d, i = locate_line(line, window)
    return image, d, i, (number - line * per_line) * STRIP, wanted


@triton.jit
def _source_line(x_ptr, window, channels, where, tap_line):
    """Where a tap's source line starts, and its length, which is 0 in the padding."""
    image, d, i, _, wanted = where
    tap_d, tap_h = locate_tap_line(tap_line, window)
    if window.deep is not None:
        d = d * window.deep.stride + window.deep.start + tap_d * window.deep.dilation
        wanted &= math.is_within(d, window.deep.size)
        image = image * window.deep.size + tl.where(wanted, d, 0)
    h = i * window.down.stride + window.down.start + tap_h * window.down.dilation
    inside = wanted & math.is_within(h, window.down.size)
    line_ptrs = x_ptr + (image * window.down.size + tl.where(inside, h, 0)) * window.across.size * channels
    return line_ptrs, tl.where(inside, window.across.size, 0)


@triton.jit
def _count_tap_lines(window):
    return window.down.taps if window.deep is None else window.deep.taps * window.down.taps


@triton.jit
def _exist(offs_c, channels, WHOLE: tl.constexpr):
    """WHOLE says that the channels fill their last tile."""
    return tl.full(offs_c.shape, True, tl.int1) if WHOLE else offs_c < channels


@triton.jit
def _load_pixel(line_ptrs, w, inside, channels, offs_c, in_c, SHARED: tl.constexpr):
    if SHARED:
        x = tl.load(line_ptrs + w)[:, None]
    else:
        ptrs = (line_ptrs + tl.where(inside, w, 0) * channels)[:, None] + offs_c[None, :]
        x = tl.load(ptrs, inside[:, None] & in_c[None, :], other=0)
    return math.widen(x)


@triton.jit(do_not_specialize=["strips"])
def depthwise_kernel(
    x_ptr, w_ptr, bias_ptr, out_ptr, pre_ptr, window, w_layout, out_layout, strips, channels, strip_span, channel_span,
    ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, INDEX: tl.constexpr,
    STRIP: tl.constexpr, TAPS: tl.constexpr, STEP: tl.constexpr, GROUP: tl.constexpr, SHARED: tl.constexpr,
    WHOLE: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """A program takes `strip_span` tiles of strips by `channel_span` tiles of channels.

    The weights are (tap rows, tap columns, GROUP, channels), so `w_layout` is only a start and the taps' strides.
    """
    if MULTIPLES_OF_8 is not None:
        (channels,) = math.assume_multiples_of_8((channels,), MULTIPLES_OF_8, 0)
        w_layout = math.assume_multiples_of_8(w_layout, MULTIPLES_OF_8, 1)
        out_layout = math.assume_multiples_of_8(out_layout, MULTIPLES_OF_8, 5)
    w_start, stride_wh, stride_ww, stride_wd = w_layout
    out_start, stride_image, stride_row, stride_column, stride_slice = out_layout
    across, lanes = window.across, tl.arange(0, BLOCK_C)
    spacing = across.stride if TAPS == 1 else 1
    program, spans = tl.program_id(0).to(INDEX), math.cdiv(channels, channel_span * BLOCK_C)
    first_s, first_c = program // spans * strip_span * BLOCK_S, program % spans * channel_span * BLOCK_C
    for s in range(tl.minimum(strip_span, math.cdiv(strips - first_s, BLOCK_S))):
        where = _locate(first_s + s * BLOCK_S + tl.arange(0, BLOCK_S), strips, window, STRIP)
        image, d, i, j, wanted = where
        for c in range(tl.minimum(channel_span, math.cdiv(channels - first_c, BLOCK_C))):
            offs_c = first_c + c * BLOCK_C + lanes
            in_c = _exist(offs_c, channels, WHOLE)
            sums = (zeros_for(x_ptr.dtype.element_ty, BLOCK_S, BLOCK_C),) * STRIP
            for turn in range(GROUP):
                for tap_line in range(_count_tap_lines(window)):
                    line_ptrs, length = _source_line(x_ptr, window, 1 if SHARED else channels, where, tap_line)
                    tap_d, tap_h = locate_tap_line(tap_line, window)
                    w_line = w_ptr + w_start + tap_d * stride_wd + tap_h * stride_wh
                    for tap_w in range(0, across.taps, TAPS):
                        w_ptrs = w_line + tap_w * stride_ww + turn * channels + offs_c
                        w = j * across.stride + across.start + tap_w * across.dilation
                        weights, xs, updated = (), (), ()
                        for tap in tl.static_range(TAPS):
                            weights += (math.widen(tl.load(w_ptrs + tap * stride_ww, in_c, other=0))[None, :],)
                        for pixel in tl.static_range(STRIP):
                            for k in tl.static_range(len(xs), pixel * STEP + TAPS):
                                at = w + k * spacing
                                inside = math.is_within(at, length)
                                xs += (_load_pixel(line_ptrs, at, inside, channels, offs_c, in_c, SHARED),)
                            total = sums[pixel]
                            for tap in tl.static_range(TAPS):
                                total += xs[pixel * STEP + tap] * weights[tap]
                            updated += (total,)
                        sums = updated
                if GROUP > 1:
                    # Each sum moves to the lane of the source channel that it meets next, and at last back to its own.
                    moved, partners = (), (lanes ^ turn ^ (turn + 1) % GROUP)[None, :].broadcast_to(BLOCK_S, BLOCK_C)
                    for pixel in tl.static_range(STRIP):
                        moved += (tl.gather(sums[pixel], partners, 1),)
                    sums = moved
            if bias_ptr is not None:
                bias = math.widen(tl.load(bias_ptr + offs_c, in_c, other=0))[None, :]
            starts = out_start + image * stride_image + d * stride_slice + i * stride_row + j * stride_column
            for pixel in tl.static_range(STRIP):
                offsets = (starts + pixel * stride_column)[:, None] + offs_c[None, :]
                mask = (wanted & (j + pixel < across.positions))[:, None] & in_c[None, :]
                result = sums[pixel] if bias_ptr is None else sums[pixel] + bias
                activate_and_store(result, out_ptr, pre_ptr, offsets, mask, ACTIVATION, PARAMETER)


@triton.jit(do_not_specialize=["strips", "splits"])
def depthwise_weight_grad_kernel(
    x_ptr, grad_ptr, out_ptr, window, strips, channels, splits,
    MULTIPLES_OF_8: tl.constexpr, INDEX: tl.constexpr, RAGGED: tl.constexpr, LINES: tl.constexpr,
    STRIP: tl.constexpr, TAPS: tl.constexpr, STEP: tl.constexpr, GROUP: tl.constexpr, SHARED: tl.constexpr,
    WHOLE: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_C: tl.constexpr,
):  # fmt: skip
    """The output is a contiguous (splits, tap rows, tap columns, GROUP, channels).

    RAGGED strips may pass the end of a line. A program takes TAPS taps on each of so many LINES.
    """
    if MULTIPLES_OF_8 is not None:
        (channels,) = math.assume_multiples_of_8((channels,), MULTIPLES_OF_8, 0)
    down, across, lanes = window.down, window.across, tl.arange(0, BLOCK_C)
    spacing = across.stride if TAPS == 1 else 1
    taps, tiles_c = _count_tap_lines(window) * across.taps, math.cdiv(channels, BLOCK_C)
    program = tl.program_id(0).to(INDEX)
    turn, program = (program % GROUP).to(tl.int32), program // GROUP
    first_tap, program = program % (taps // (LINES * TAPS)) * LINES * TAPS, program // (taps // (LINES * TAPS))
    offs_c, split = program % tiles_c * BLOCK_C + lanes, program // tiles_c
    in_c = _exist(offs_c, channels, WHOLE)
    tap_line, tap_w = first_tap // across.taps, first_tap % across.taps
    zero = zeros_for(x_ptr.dtype.element_ty, BLOCK_S, BLOCK_C)
    sums = (zero,) * (LINES * TAPS)
    first, stop = share_of_steps(strips, split, splits)
    for s in range(first, stop, BLOCK_S):
        where = _locate(s + tl.arange(0, BLOCK_S), stop, window, STRIP)
        image, d, i, j, _ = where
        if window.deep is not None:
            image = image * window.deep.positions + d
        grad_ptrs = grad_ptr + ((image * down.positions + i) * across.positions + j) * channels
        w, added = j * across.stride + across.start + tap_w * across.dilation, ()
        for line in tl.static_range(LINES):
            line_ptrs, length = _source_line(x_ptr, window, 1 if SHARED else channels, where, tap_line + line)
            left = tl.where(length > 0, across.positions - j, 0)
            # A strip is summed from zero, so that it need not wait for the one before.
            parts, xs = (zero,) * TAPS, ()
            for pixel in tl.static_range(STRIP):
                for k in tl.static_range(len(xs), pixel * STEP + TAPS):
                    at = w + k * spacing
                    inside = math.is_within(at, length) if RAGGED or across.bound is not None else length > 0
                    xs += (_load_pixel(line_ptrs, at, inside, channels, offs_c, in_c, SHARED),)
                exists = pixel < left if RAGGED else length > 0
                grads = _load_pixel(grad_ptrs, pixel, exists, channels, offs_c, in_c, False)
                if GROUP > 1:
                    grads = tl.gather(grads, (lanes ^ turn)[None, :].broadcast_to(BLOCK_S, BLOCK_C), 1)
                updated = ()
                for tap in tl.static_range(TAPS):
                    x = xs[pixel * STEP + tap]
                    if RAGGED:
                        # Past the line's end, 0 times an infinity would be NaN.
                        x = tl.where(exists[:, None], x, 0)
                    updated += (x * grads if pixel == 0 else parts[tap] + x * grads,)
                parts = updated
            for tap in tl.static_range(TAPS):
                added += (sums[line * TAPS + tap] + parts[tap],)
        sums = added
    for tap in tl.static_range(LINES * TAPS):
        tap_ptr = out_ptr + ((split * taps + first_tap + tap) * GROUP + turn) * channels
        tl.store(tap_ptr + offs_c, tl.sum(sums[tap], 0), in_c)


@triton.jit(do_not_specialize=["channels", "columns", "group", "backward"])
def by_tap_kernel(
    weight_ptr, by_tap_ptr, strides, channels, columns, group, backward,
    UNPACKS: tl.constexpr, INDEX: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Between a weight and its (tap rows, tap columns, group, channels). `backward`, the sources are its outputs."""
    stride_output, stride_input, stride_row, stride_column = strides
    program, tiles = tl.program_id(0).to(INDEX), math.cdiv(channels, BLOCK)
    line, sources = program // tiles, program % tiles * BLOCK + tl.arange(0, BLOCK)
    tap, partners = line // group, sources ^ line % group
    outputs, inputs = tl.where(backward != 0, sources, partners), tl.where(backward != 0, partners, sources)
    weight_ptr += tap // columns * stride_row + tap % columns * stride_column
    weight_ptrs = weight_ptr + outputs * stride_output + (inputs & (group - 1)) * stride_input
    by_tap_ptrs, mask = by_tap_ptr + line * channels + sources, sources < channels
    if UNPACKS:
        tl.store(weight_ptrs, tl.load(by_tap_ptrs, mask, other=0), mask)
    else:
        tl.store(by_tap_ptrs, tl.load(weight_ptrs, mask, other=0), mask)


class DepthwiseTile(NamedTuple):
    """The output pixels and the channels of a program."""

    pixels: int
    channels: int
    taps: int
    splits: int = 1


@tunable(plane(_SIDES, exact=["channels", "taps"]))
def depthwise(target: Target, width: int, channels: int, taps: int) -> DepthwiseTile:
    """`width` and `taps` count along one line."""
    across = power_of_two(channels, 16, 256 if target.is_cpu else 64 if channels % 128 else 128)
    pixels = min(256, 16384 // across) if target.is_cpu else 128 * target.warp_size // across
    return DepthwiseTile(pixels, across, taps if 0 < taps <= _MOST_UNROLLED_TAPS else 1)


@tunable(plane(_SIDES, exact=["channels", "rows", "taps"]))
def depthwise_weight_grad(target: Target, lines: int, width: int, channels: int, rows: int, taps: int) -> DepthwiseTile:
    tile = depthwise(target, width, channels, taps)
    programs = (
        cdiv(channels, 2 * target.lanes) if target.is_cpu else rows * taps // tile.taps * cdiv(channels, tile.channels)
    )
    # Short sums round little, and the programs that share a split's lines find them in cache.
    splits = max(cdiv(4 * target.processors, programs), lines * width * channels // 2**16)
    return tile._replace(splits=max(1, min(splits, max(lines // 8, lines * width // 1024))))


class _Strips(NamedTuple):
    """How a tile is walked, as the kernels' constants."""

    STRIP: int
    TAPS: int
    STEP: int
    GROUP: int
    SHARED: bool
    WHOLE: bool
    BLOCK_S: int
    BLOCK_C: int


def _strips(target: Target, tile: DepthwiseTile, window: Window, x: Spec, channels: int, group: int) -> _Strips:
    across = window.across
    taps = tile.taps if across.dilation == 1 and across.stride <= min(2, tile.taps) else 1
    step, is_shared = across.stride if taps > 1 else 1, x.shape[1] < channels
    if not target.is_cpu:
        strip = min(tile.pixels, 4 if taps <= 3 else 2)
        return _Strips(
            strip, taps, step, group, is_shared, channels % tile.channels == 0, tile.pixels // strip, tile.channels
        )
    # The registers hold a strip's sums, a line's weights, and as many source pixels.
    registers = target.registers * 4 // max(4, x.itemsize) - 2
    lengths = (8, 7) if registers >= 8 + 2 * taps else (4,)
    strip = min(lengths, key=lambda length: -across.positions % length) if across.positions > 4 else 4
    fits_twice = (
        2 * (strip + taps) + (1 if is_shared else 2) * taps <= registers
        and group == 1
        and channels % (2 * target.lanes) == 0
    )
    block = target.lanes * (2 if fits_twice else 1)
    return _Strips(strip, taps, step, group, is_shared, channels % block == 0, 1, block)


def suits(target: Target, groups: int, depth: int, width: int) -> bool:
    """Each group turns `depth` channels into `width`. Only a CPU exchanges a vector's lanes at no cost."""
    if groups == 1:
        return target.is_cpu and depth == 1 and width >= target.lanes // 4
    # Groups of 16 fill the smallest dot, which then takes a third of the time.
    return depth == width and (depth == 1 or (target.is_cpu and depth in powers(2, min(target.lanes, 8))))


def packed(plan: Plan, weight: Spec, window: Window, backward: bool) -> tuple[Spec, WeightLayout]:
    channels, group, rows, columns = weight.shape
    by_tap = plan.empty((rows, columns, group, channels), weight.dtype)
    _rearrange(plan, weight, by_tap, backward=int(backward), UNPACKS=False)
    return by_tap, WeightLayout(0, by_tap.stride(0), by_tap.stride(1), 0, 0, 0, window.down.taps * by_tap.stride(0))


def _rearrange(plan: Plan, weight: Spec, by_tap: Spec, **direction: Any) -> None:
    (channels, group, rows, columns), block = weight.shape, 256
    plan.launch(
        by_tap_kernel, (rows * columns * group * cdiv(channels, block),),
        weight_ptr=weight, by_tap_ptr=by_tap, strides=weight.strides, channels=channels, columns=columns, group=group,
        INDEX=index_type(weight), BLOCK=block, **direction,
    )  # fmt: skip


def _for_unmasked_loads(plan: Plan, x: Spec, window: Window, strip: int) -> tuple[Spec, Window]:
    """A source of one channel, widened, with zeros wherever a whole strip may read. It is small beside the output."""
    axes = window.axes
    positions = *(axis.positions for axis in axes[:-1]), cdiv(window.across.positions, strip) * strip
    sizes = [
        max((count - 1) * axis.stride + (axis.taps - 1) * axis.dilation + 1, axis.size - axis.start)
        for count, axis in zip(positions, axes, strict=True)
    ]
    if x.itemsize >= 4 and all(axis.start == 0 and size == axis.size for size, axis in zip(sizes, axes, strict=True)):
        return x, window
    padded = plan.zeros((len(x), *sizes), accumulator_dtype(x.dtype))
    inside = padded[..., *(slice(-axis.start, axis.size - axis.start) for axis in axes)]
    plan.copy(inside, x.view(inside.shape))
    axes = tuple(axis._replace(size=size, start=0, bound=None) for size, axis in zip(sizes, axes, strict=True))
    return padded, Window.of(axes)


def convolve(
    plan: Plan, x: Spec, by_tap: Spec, weights: WeightLayout, window: Window, layout: OutLayout, epilogue: Epilogue
) -> None:
    (_, _, group, channels), across = by_tap.shape, window.across
    tile = depthwise(plan.target, across.positions, channels, across.taps)
    walk = _strips(plan.target, tile, window, x, channels, group)
    if walk.SHARED:
        x, window = _for_unmasked_loads(plan, x, window, walk.STRIP)
    strips = len(x) * window.lines * cdiv(across.positions, walk.STRIP)
    strip_span, channel_span = cdiv(tile.pixels, walk.STRIP * walk.BLOCK_S), cdiv(tile.channels, walk.BLOCK_C)
    w_layout = weights.start, weights.tap_row, weights.tap_column, weights.tap_slice
    plan.launch(
        depthwise_kernel, (cdiv(strips, strip_span * walk.BLOCK_S) * cdiv(channels, channel_span * walk.BLOCK_C),),
        x_ptr=x, w_ptr=by_tap, bias_ptr=epilogue.bias, **epilogue.activation_arguments(),
        window=window, w_layout=w_layout, out_layout=layout, strips=strips, channels=channels,
        strip_span=strip_span, channel_span=channel_span,
        MULTIPLES_OF_8=multiples_of_8(plan.target, channels, *w_layout, *layout),
        INDEX=index_type(x, by_tap, epilogue.out), **walk._asdict(),
    )  # fmt: skip


def weight_grad(plan: Plan, grad: Spec, x: Spec, window: Window, out: Spec) -> None:
    (channels, group, _, _), (down, across, _) = out.shape, window
    lines, taps = len(x) * window.lines, window.tap_lines * across.taps
    tile = depthwise_weight_grad(plan.target, lines, across.positions, channels, window.tap_lines, across.taps)
    walk = _strips(plan.target, tile, window, x, channels, group)
    unrolled_lines = 1
    if plan.target.is_cpu:
        # No sum belongs to a pixel here, so the registers allow any strip, and all taps of a small window.
        even = next((length for length in range(14, 3, -1) if across.positions % length == 0), walk.STRIP)
        walk = walk._replace(STRIP=walk.STRIP if across.positions % walk.STRIP == 0 else even)
        is_small = walk.TAPS == across.taps and down.taps * across.taps <= _MOST_UNROLLED_WINDOW
        unrolled_lines = down.taps if is_small else 1
    if walk.SHARED:
        x, window = _for_unmasked_loads(plan, x, window, walk.STRIP)
    parts = taps // (unrolled_lines * walk.TAPS) * group
    partials = plan.empty((1, tile.splits, taps * group, channels), accumulator_dtype(x.dtype))
    plan.launch(
        depthwise_weight_grad_kernel, (tile.splits * cdiv(channels, walk.BLOCK_C) * parts,),
        x_ptr=x, grad_ptr=grad, out_ptr=partials, window=window,
        strips=lines * cdiv(across.positions, walk.STRIP), channels=channels, splits=tile.splits,
        MULTIPLES_OF_8=multiples_of_8(plan.target, channels), INDEX=index_type(x, grad, partials),
        RAGGED=across.positions % walk.STRIP != 0, LINES=unrolled_lines, **walk._asdict(),
    )  # fmt: skip
    by_tap = plan.empty((taps * group, channels), out.dtype)
    finish_splits(plan, partials, Epilogue(by_tap))
    _rearrange(plan, out, by_tap, backward=0, UNPACKS=True)
