"""Winograd's F(2x2, 3x3): a square of 2 x 2 outputs from 16 products, where the direct sum takes 36.

Along one axis, the sources d0..d3 and the taps g0..g2 give the outputs m0 + m1 + m2 and m1 - m2 + m3, with

    m0 = (d0 - d2) g0    m1 = (d1 + d2) (g0 + g1 + g2) / 2    m2 = (d2 - d1) (g0 - g1 + g2) / 2    m3 = (d3 - d1) g2

The number of m is a point. Each pair of points, one down and one across, is a matrix product over the channels.
The differences turn an infinity into NaN, so each program reports whether all that it computed was finite.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.dense.conv.geometry import OutLayout, WeightLayout, Window
from tilewright.kernels.shared import math
from tilewright.kernels.shared.dot import DotTile, accumulate, share_of_steps
from tilewright.kernels.shared.epilogue import Epilogue, activate_and_store
from tilewright.kernels.shared.repack import transpose_into
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import cdiv, index_type, power_of_two
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

_POINTS = 16


@triton.jit
def _locate(square, squares, window):
    """The image and the first output pixel of each square, and whether there is such a square."""
    per_line, per_image = math.cdiv(window.across.positions, 2), math.cdiv(window.down.positions, 2)
    line = square // per_line
    image = line // per_image
    return image, 2 * (line - image * per_image), 2 * (square - line * per_line), square < squares


@triton.jit
def _load_pixels(ptr, height, width, channels, image, h, w, wanted, offs_c):
    inside = wanted & math.is_within(h, height) & math.is_within(w, width)
    first = tl.where(inside, (image * height + h) * width + w, 0) * channels
    return tl.load(ptr + first[:, None] + offs_c[None, :], inside[:, None] & (offs_c < channels)[None, :], other=0)


@triton.jit
def _sources_of(point):
    """The point takes the first source, plus the sign times the second."""
    return point, tl.where(point < 2, 2, 1), tl.where(point == 1, 1.0, -1.0)


@triton.jit
def _load_sources(x_ptr, window, channels, where, point_h, point_w, offs_c):
    image, i, j, wanted = where
    down, across = window
    upper, lower, sign_h = _sources_of(point_h)
    left, right, sign_w = _sources_of(point_w)
    lines = ()
    for line in tl.static_range(2):
        h, w = i + down.start + (lower if line else upper), j + across.start
        first = _load_pixels(x_ptr, down.size, across.size, channels, image, h, w + left, wanted, offs_c)
        second = _load_pixels(x_ptr, down.size, across.size, channels, image, h, w + right, wanted, offs_c)
        lines += (first + sign_w * second,)
    return lines[0] + sign_h * lines[1]


@triton.jit
def _load_operands(source, step):
    x_ptr, w_ptrs, window, depth, width, where, point_h, point_w, offs_k, in_n = source
    offs_c = step * offs_k.shape[0] + offs_k
    sources = _load_sources(x_ptr, window, depth, where, point_h, point_w, offs_c)
    rows = (4 * point_h + point_w) * depth + offs_c
    return sources, tl.load(w_ptrs + rows[:, None] * width, (offs_c < depth)[:, None] & in_n[None, :], other=0)


@triton.jit
def _is_finite(x):
    total = tl.sum(tl.sum(x, 0))
    return total - total == 0


@triton.jit(do_not_specialize=["squares", "window", "out_layout"])
def winograd_kernel(
    x_ptr, w_ptr, bias_ptr, out_ptr, pre_ptr, finite_ptr, window, out_layout, squares, depth, width,
    ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The weights are a contiguous (4, 4, depth, width), as `winograd_weights_kernel` leaves them."""
    program, tiles_m = tl.program_id(0).to(INDEX), math.cdiv(squares, BLOCK_M)
    where = _locate(program % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M), squares, window)
    offs_n, offs_k = program // tiles_m * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K).to(INDEX)
    in_n, steps, zero = offs_n < width, math.cdiv(depth, BLOCK_K), tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    top_left, top_right, bottom_left, bottom_right = zero, zero, zero, zero
    for point_h in range(4):
        m = ()
        for point_w in tl.static_range(4):
            source = (x_ptr, w_ptr + offs_n[None, :], window, depth, width, where, point_h, point_w, offs_k, in_n)
            m += (accumulate(zero, 0, steps, _load_operands, source, "ieee"),)
        left, right = m[0] + m[1] + m[2], m[1] - m[2] + m[3]
        of_top, of_bottom = tl.where(point_h < 3, 1.0, 0.0), tl.where(point_h == 2, -1.0, tl.minimum(point_h, 1.0))
        top_left, top_right = top_left + of_top * left, top_right + of_top * right
        bottom_left, bottom_right = bottom_left + of_bottom * left, bottom_right + of_bottom * right
    tl.store(finite_ptr + program, _is_finite(top_left + top_right + bottom_left + bottom_right))
    image, i, j, wanted = where
    results = (top_left, top_right, bottom_left, bottom_right)
    for corner in tl.static_range(4):
        h, w, result = i + corner // 2, j + corner % 2, results[corner]
        if bias_ptr is not None:
            result += tl.load(bias_ptr + offs_n, in_n, other=0).to(tl.float32)[None, :]
        first = out_layout.start + image * out_layout.image + h * out_layout.row + w * out_layout.column
        mask = (wanted & (h < window.down.positions) & (w < window.across.positions))[:, None] & in_n[None, :]
        activate_and_store(result, out_ptr, pre_ptr, first[:, None] + offs_n[None, :], mask, ACTIVATION, PARAMETER)


@triton.jit
def _at_points(g0, g1, g2):
    return g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2


@triton.jit
def winograd_weights_kernel(w_ptr, out_ptr, layout, depth, width, INDEX: tl.constexpr, BLOCK: tl.constexpr):
    """A program takes one source channel. Output channels are contiguous."""
    source = tl.program_id(0).to(INDEX)
    for start in range(0, width, BLOCK):
        offs = start + tl.arange(0, BLOCK).to(INDEX)
        lines = ()
        for row in tl.static_range(3):
            ptrs, taps = w_ptr + layout.start + row * layout.tap_row + source * layout.source_channel + offs, ()
            for column in tl.static_range(3):
                taps += (tl.load(ptrs + column * layout.tap_column, offs < width, other=0),)
            lines += (_at_points(*taps),)
        for point_w in tl.static_range(4):
            points = _at_points(lines[0][point_w], lines[1][point_w], lines[2][point_w])
            for point_h in tl.static_range(4):
                first = ((4 * point_h + point_w) * tl.cast(depth, INDEX) + source) * width
                tl.store(out_ptr + first + offs, points[point_h], offs < width)


@triton.jit
def _load_squares(source, step):
    x_ptr, grad_ptr, window, squares, depth, width, point_h, point_w, offs_m, offs_n, offs_k = source
    where = _locate(step * offs_k.shape[0] + offs_k, squares, window)
    image, i, j, wanted = where
    height, length = window.down.positions, window.across.positions
    # Points 0 and 3 take one gradient each, point 1 their sum, and point 2 their difference.
    sign_h, sign_w = tl.where(point_h == 2, -1.0, 1.0), tl.where(point_w == 2, -1.0, 1.0)
    lines = ()
    for line in tl.static_range(2):
        is_taken = wanted & (point_h != (0 if line else 3))
        left = _load_pixels(grad_ptr, height, length, width, image, i + line, j, is_taken & (point_w != 3), offs_m)
        right = _load_pixels(grad_ptr, height, length, width, image, i + line, j + 1, is_taken & (point_w != 0), offs_m)
        lines += (left + sign_w * right,)
    return (lines[0] + sign_h * lines[1]).T, _load_sources(x_ptr, window, depth, where, point_h, point_w, offs_n)


@triton.jit(do_not_specialize=["squares", "window", "splits"])
def winograd_weight_grad_kernel(
    x_ptr, grad_ptr, out_ptr, window, squares, depth, width, splits,
    INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """The gradient of the weights at the points, as a contiguous (splits, 4, 4, width, depth)."""
    tiles_m, tiles_n = math.cdiv(width, BLOCK_M), math.cdiv(depth, BLOCK_N)
    # Neighbouring programs read the same pixels.
    program = tl.program_id(0).to(INDEX)
    point, program = program % 16, program // 16
    offs_n, program = program % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N), program // tiles_n
    offs_m, split = program % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M), program // tiles_m
    offs_k = tl.arange(0, BLOCK_K).to(INDEX)
    source = (x_ptr, grad_ptr, window, squares, depth, width, point // 4, point % 4, offs_m, offs_n, offs_k)
    first, stop = share_of_steps(math.cdiv(squares, BLOCK_K), split, splits)
    acc = accumulate(tl.zeros((BLOCK_M, BLOCK_N), tl.float32), first, stop, _load_squares, source, "ieee")
    offsets = ((split * 16 + point) * width + offs_m[:, None]) * depth + offs_n[None, :]
    tl.store(out_ptr + offsets, acc, (offs_m < width)[:, None] & (offs_n < depth)[None, :])


@triton.jit
def _at_taps(m0, m1, m2, m3):
    return m0 + (m1 + m2) * 0.5, (m1 - m2) * 0.5, m3 + (m1 + m2) * 0.5


@triton.jit(do_not_specialize=["splits"])
def winograd_taps_kernel(
    partials_ptr, out_ptr, finite_ptr, depth, width, splits, INDEX: tl.constexpr, BLOCK: tl.constexpr
):
    """Sums the splits, and goes from points to taps. A program writes one output channel's (3, 3, depth)."""
    channel, each = tl.program_id(0).to(INDEX), tl.cast(depth, INDEX) * width
    checksum = tl.zeros((1, BLOCK), tl.float32)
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
                checksum += taps[row][None, :]
    tl.store(finite_ptr + channel, _is_finite(checksum))


class Method(NamedTuple):
    uses_winograd: bool


@TileChoice
def method(target: Target, squares: int, pixels: int, depth: int, width: int) -> Method:
    """Transforms cost as much as they save if channels are few, or if the weights outnumber the pixels."""
    # A GPU would rather use its tensor cores, and a plan there must not read back whether all was finite.
    is_large = min(depth, width) >= 32 and squares >= max(128, min(depth, width) // 2)
    return Method(target.is_cpu and is_large and pixels >= 3 * squares)


@TileChoice
def winograd_tile(target: Target, squares: int, depth: int, width: int) -> DotTile:
    n = power_of_two(width, 32, 128)
    is_ample = cdiv(squares, 128) * cdiv(width, n) >= 4 * target.processors
    return DotTile(128 if is_ample else 64, n, power_of_two(depth, 32, 256))


@TileChoice
def winograd_weight_grad_tile(target: Target, squares: int, depth: int, width: int) -> DotTile:
    tile = DotTile(power_of_two(width, 32, 256), power_of_two(depth, 32, 256), 128)
    # A split's pixels should stay in cache for all its programs, but outweigh the partial sums that it writes.
    each = max(2**15 // (depth + width), 8 * min(depth, width))
    return tile._replace(splits=max(1, squares // each))


def _squares(x: Spec, window: Window) -> int:
    return len(x) * cdiv(window.down.positions, 2) * cdiv(window.across.positions, 2)


def suits(target: Target, x: Spec, window: Window, groups: int, width: int) -> bool:
    if (
        x.dtype != torch.float32
        or groups > 1
        or any((each.taps, each.stride, each.dilation) != (3, 1, 1) for each in window)
    ):
        return False
    pixels = len(x) * window.down.positions * window.across.positions
    return method(target, _squares(x, window), pixels, x.shape[1], width).uses_winograd


def convolve(
    plan: Plan, x: Spec, weight: Spec, weights: WeightLayout, window: Window, layout: OutLayout, epilogue: Epilogue
) -> Spec:
    """`weight` is channels-last. Returns flags, which are all true if the result is right."""
    depth, width, squares = x.shape[1], epilogue.out.shape[1], _squares(x, window)
    if weights.output_channel != 1:
        transpose_into(plan, weight, by_source := plan.empty((9 * depth, width), x.dtype), 1, width, 9 * depth)
        weight, weights = by_source, WeightLayout(0, 3 * depth * width, depth * width, width, 1, 0)
    at_points = plan.empty((_POINTS, depth, width), x.dtype)
    plan.launch(
        winograd_weights_kernel, (depth,), w_ptr=weight, out_ptr=at_points, layout=weights, depth=depth, width=width,
        INDEX=index_type(weight, at_points), BLOCK=plan.target.lanes,
    )  # fmt: skip
    tile = winograd_tile(plan.target, squares, depth, width)
    finite = plan.empty((tile.tiles_in(squares, width),), torch.bool)
    plan.launch(
        winograd_kernel, finite.shape,
        x_ptr=x, w_ptr=at_points, bias_ptr=epilogue.bias, **epilogue.activation_arguments(), finite_ptr=finite,
        window=window, out_layout=layout, squares=squares, depth=depth, width=width,
        INDEX=index_type(x, at_points, epilogue.out), **tile.options(plan.target, x.dtype),
    )  # fmt: skip
    return finite


def weight_grad(plan: Plan, grad: Spec, x: Spec, window: Window, out: Spec) -> Spec:
    """All are channels-last. Returns flags, which are all true if the result is right."""
    (width, depth, _, _), squares = out.shape, _squares(x, window)
    tile = winograd_weight_grad_tile(plan.target, squares, depth, width)
    partials, finite = plan.empty((tile.splits, _POINTS, width, depth), x.dtype), plan.empty((width,), torch.bool)
    sizes = dict(depth=depth, width=width, splits=tile.splits, INDEX=index_type(x, grad, partials))
    plan.launch(
        winograd_weight_grad_kernel, (tile.splits * _POINTS * tile.tiles_in(width, depth),),
        x_ptr=x, grad_ptr=grad, out_ptr=partials, window=window, squares=squares,
        **sizes, **tile.options(plan.target, x.dtype),
    )  # fmt: skip
    plan.launch(
        winograd_taps_kernel, (width,),
        partials_ptr=partials, out_ptr=out, finite_ptr=finite, **sizes, BLOCK=plan.target.lanes,
    )  # fmt: skip
    return finite
