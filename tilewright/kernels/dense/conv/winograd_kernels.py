"""Winograd's F(2x2, 3x3): a square of 2 x 2 outputs from 16 products, where the direct sum takes 36.

Along one axis, the sources d0..d3 and the taps g0..g2 give the outputs m0 + m1 + m2 and m1 - m2 + m3, with

    m0 = (d0 - d2) g0    m1 = (d1 + d2) (g0 + g1 + g2) / 2    m2 = (d2 - d1) (g0 - g1 + g2) / 2    m3 = (d3 - d1) g2

The number of m is a point. Each pair of points, one down and one across, is a matrix product over the channels.
A program takes a few squares to the points in scratch of its own, and multiplies them while they are in its cache.
Channels lie there in panels of SIDE, so that a dot reads its operands in place.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.dot import accumulate, share_of_steps
from tilewright.kernels.shared.epilogue import activate_and_store


class Squares(NamedTuple):
    """`count` in all. An image has `rows` by `columns` of them."""

    count: int
    rows: int
    columns: int


class Pixels(NamedTuple):
    """The size of dense channels-last images, and where the first square's pixels start."""

    height: int
    width: int
    channels: int
    top: int = 0
    left: int = 0


class Points(NamedTuple):
    """Values at the points, with the strides of (any, point, panel, row, SIDE)."""

    ptr: tl.tensor
    outer: int
    point: int
    panel: int


@triton.jit
def _locate(square, squares):
    """The image and the first output pixel."""
    line = square // squares.columns
    image = line // squares.rows
    return image, 2 * (line - image * squares.rows), 2 * (square - line * squares.columns)


@triton.jit
def _load_line(x_ptr, pixels, image, h, j, offs, is_wanted, LENGTH: tl.constexpr):
    h, line = h + pixels.top, ()
    width = tl.where(math.is_within(h, pixels.height) & is_wanted, pixels.width, 0)
    for column in tl.static_range(LENGTH):
        w = j + pixels.left + column
        ptrs = x_ptr + ((image * pixels.height + h) * pixels.width + w) * pixels.channels + offs
        line += (tl.load(ptrs, math.is_within(w, width) & (offs < pixels.channels), other=0),)
    return line


@triton.jit
def _along_axis(d):
    """From four sources to the points, or from the gradients of two outputs to theirs."""
    if len(d) == 4:
        points = d[0] - d[2], d[1] + d[2], d[2] - d[1], d[3] - d[1]
    else:
        points = d[0], d[0] + d[1], d[0] - d[1], d[1]
    return points


@triton.jit
def _in_panels(points, row, start, SIDE: tl.constexpr, LANES: tl.constexpr):
    """The offsets of a vector of channels."""
    return start // SIDE * points.panel + row * SIDE + start % SIDE + tl.arange(0, LANES)


@triton.jit
def _is_finite(total):
    return total - total == 0


@triton.jit
def _store_all_points(x_ptr, pixels, squares, first, count, own_ptr, points, SIDE: tl.constexpr, LANES: tl.constexpr):
    for row in range(count):
        image, i, j = _locate(first + row + tl.arange(0, 1), squares)
        for start in range(0, pixels.channels, LANES):
            offs, lines = start + tl.arange(0, LANES), ()
            for down in tl.static_range(4):
                lines += (_along_axis(_load_line(x_ptr, pixels, image, i + down, j, offs, True, 4)),)
            ptrs = own_ptr + _in_panels(points, row, start, SIDE, LANES)
            for across in tl.static_range(4):
                upright = _along_axis((lines[0][across], lines[1][across], lines[2][across], lines[3][across]))
                for down in tl.static_range(4):
                    tl.store(ptrs + (4 * down + across) * points.point, upright[down])


@triton.jit
def _load_channels(source, step):
    sources_ptrs, panel_stride, factors_ptrs, in_m, in_n, offs, depth = source
    in_k = offs < depth - step * offs.shape[0]
    sources = tl.load(sources_ptrs + step * panel_stride, in_m[:, None] & in_k[None, :], other=0)
    factors = tl.load(factors_ptrs + step * offs.shape[0] * offs.shape[0], in_k[:, None] & in_n[None, :], other=0)
    return sources, factors


@triton.jit(do_not_specialize=["squares", "sources", "outputs", "layout", "panel_shares"])
def winograd_kernel(
    x_ptr, factors, scratch, bias_ptr, out_ptr, pre_ptr, finite_ptr, squares, sources, outputs, layout, panel_shares,
    ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    SIDE: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A program takes a share of the squares and a share of the output's panels. `factors` starts with those panels."""
    program, offs = tl.program_id(0).to(INDEX), tl.arange(0, SIDE)
    depth, width, own_ptr = sources.channels, outputs.channels, scratch.ptr + program * scratch.outer
    begin, end = share_of_steps(squares.count, program // panel_shares, tl.num_programs(0) // panel_shares)
    first_panel, stop_panel = share_of_steps(math.cdiv(width, SIDE), program % panel_shares, panel_shares)
    block, zeros = offs[:, None] * SIDE + offs[None, :], tl.zeros((SIDE, SIDE), tl.float32)
    checksum = tl.zeros((SIDE,), tl.float32)
    for first in range(begin, end, SIDE):
        tl.debug_barrier()
        _store_all_points(x_ptr, sources, squares, first, tl.minimum(SIDE, end - first), own_ptr, scratch, SIDE, LANES)
        tl.debug_barrier()
        image, i, j = _locate(first + offs, squares)
        in_m = offs < end - first
        for panel in range(first_panel, stop_panel):
            in_n, results = offs < width - panel * SIDE, (zeros,) * 4
            for down in range(4):
                m = ()
                for across in tl.static_range(4):
                    source = (
                        own_ptr + (4 * down + across) * scratch.point + block, scratch.panel,
                        factors.ptr + panel * factors.outer + (4 * down + across) * factors.point + block,
                        in_m, in_n, offs, depth,
                    )  # fmt: skip
                    m += (accumulate(zeros, 0, math.cdiv(depth, SIDE), _load_channels, source, PRECISION),)
                left, right = m[0] + m[1] + m[2], m[1] - m[2] + m[3]
                upper, lower = tl.where(down < 3, 1.0, 0.0), tl.where(down == 0, 0.0, tl.where(down == 2, -1.0, 1.0))
                results = (
                    results[0] + upper * left, results[1] + upper * right,
                    results[2] + lower * left, results[3] + lower * right,
                )  # fmt: skip
            checksum += tl.sum(results[0] + results[1] + results[2] + results[3], 0)
            channels = panel * SIDE + offs
            for corner in tl.static_range(4):
                h, w, result = i + corner // 2, j + corner % 2, results[corner]
                if bias_ptr is not None:
                    result += tl.load(bias_ptr + channels, in_n, other=0).to(tl.float32)[None, :]
                pixel = layout.start + image * layout.image + h * layout.row + w * layout.column
                mask = (in_m & (h < outputs.height) & (w < outputs.width))[:, None] & in_n[None, :]
                offsets = pixel[:, None] + channels[None, :]
                activate_and_store(result, out_ptr, pre_ptr, offsets, mask, ACTIVATION, PARAMETER)
    tl.store(finite_ptr + program, _is_finite(tl.sum(checksum)))


@triton.jit
def _at_points(g0, g1, g2):
    return g0, (g0 + g2 + g1) * 0.5, (g0 + g2 - g1) * 0.5, g2


@triton.jit
def winograd_weights_kernel(
    w_ptr, factors, unmasked_ptr, layout, width, INDEX: tl.constexpr, SIDE: tl.constexpr, LANES: tl.constexpr
):
    """A program takes one source channel. Output channels are contiguous."""
    source, sizes = tl.program_id(0).to(INDEX), (tl.zeros((LANES,), tl.float32),) * 9
    for start in range(0, width, LANES):
        offs = start + tl.arange(0, LANES).to(INDEX)
        lines, larger = (), ()
        for row in tl.static_range(3):
            ptrs, taps = w_ptr + layout.start + row * layout.tap_row + source * layout.source_channel + offs, ()
            for column in tl.static_range(3):
                taps += (tl.load(ptrs + column * layout.tap_column, offs < width, other=0),)
                larger += (sizes[3 * row + column] + tl.abs(taps[column]),)
            lines += (_at_points(*taps),)
        sizes = larger
        out_ptrs = factors.ptr + tl.cast(start // SIDE, INDEX) * factors.outer + source * SIDE
        out_ptrs += start % SIDE + tl.arange(0, LANES)
        for across in tl.static_range(4):
            upright = _at_points(lines[0][across], lines[1][across], lines[2][across])
            for down in tl.static_range(4):
                tl.store(out_ptrs + (4 * down + across) * factors.point, upright[down])
    is_unmasked = tl.sum(sizes[0]) > 0
    for tap in tl.static_range(1, 9):
        is_unmasked &= tl.sum(sizes[tap]) > 0
    tl.store(unmasked_ptr + source, is_unmasked)


@triton.jit
def _store_line_of_points(
    x_ptr, pixels, squares, first, count, channels, down, own_ptr, points,
    LENGTH: tl.constexpr, SIDE: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """The four points across at one point `down`, each of which is a sum of two lines of pixels at most."""
    if LENGTH == 4:
        one, other, sign = down, tl.where(down < 2, 2, 1), tl.where(down == 1, 1.0, -1.0)
    else:
        one, other, sign = down // 3, 1, tl.where(down == 2, -1.0, 1.0)
    has_other = ((down == 1) | (down == 2)) | (LENGTH == 4)
    for row in range(count):
        image, i, j = _locate(first + row + tl.arange(0, 1), squares)
        for start in range(channels[0], channels[1], LANES):
            offs, line = start + tl.arange(0, LANES), ()
            ones = _load_line(x_ptr, pixels, image, i + one, j, offs, True, LENGTH)
            others = _load_line(x_ptr, pixels, image, i + other, j, offs, has_other, LENGTH)
            for column in tl.static_range(LENGTH):
                line += (ones[column] + sign * others[column],)
            ptrs, level = own_ptr + _in_panels(points, row, start - channels[0], SIDE, LANES), _along_axis(line)
            for across in tl.static_range(4):
                tl.store(ptrs + across * points.point, level[across])


@triton.jit
def _load_squares(source, step):
    grads_ptrs, sources_ptrs, in_m, in_n, offs, count = source
    in_k, offset = (offs < count - step * offs.shape[0])[:, None], step * offs.shape[0] * offs.shape[0]
    grads = tl.load(grads_ptrs + offset, in_k & in_m[None, :], other=0)
    return grads.T, tl.load(sources_ptrs + offset, in_k & in_n[None, :], other=0)


@triton.jit
def _at_taps(m0, m1, m2, m3):
    return m0 + (m1 + m2) * 0.5, (m1 - m2) * 0.5, m3 + (m1 + m2) * 0.5


@triton.jit(do_not_specialize=["squares", "sources", "outputs", "panel_shares", "chunk"])
def winograd_weight_grad_kernel(
    x_ptr, grad_ptr, scratch, partials_ptr, squares, sources, outputs, panel_shares, chunk,
    PRECISION: tl.constexpr, INDEX: tl.constexpr, SIDE: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """A program takes one point down, a share of the gradient's panels, and a split of the squares, a `chunk` at once.

    `partials_ptr` is a contiguous (splits, points down, width, taps across, depth).
    """
    program, offs = tl.program_id(0).to(INDEX), tl.arange(0, SIDE)
    depth, width = sources.channels, outputs.channels
    down, share, split = program % 4, program // 4 % panel_shares, program // 4 // panel_shares
    begin, end = share_of_steps(squares.count, split, tl.num_programs(0) // 4 // panel_shares)
    first_panel, stop_panel = share_of_steps(math.cdiv(width, SIDE), share, panel_shares)
    own_channels = first_panel * SIDE, tl.minimum(stop_panel * SIDE, width)
    sources_ptr = scratch.ptr + program * scratch.outer
    grads_ptr = sources_ptr + math.cdiv(depth, SIDE) * scratch.panel
    block, zeros = offs[:, None] * SIDE + offs[None, :], tl.zeros((SIDE, SIDE), tl.float32)
    for first in range(begin, end, chunk):
        count = tl.minimum(chunk, end - first)
        tl.debug_barrier()
        _store_line_of_points(
            x_ptr, sources, squares, first, count, (0, depth), down, sources_ptr, scratch, 4, SIDE, LANES
        )
        _store_line_of_points(
            grad_ptr, outputs, squares, first, count, own_channels, down, grads_ptr, scratch, 2, SIDE, LANES
        )
        tl.debug_barrier()
        for panel in range(first_panel, stop_panel):
            for source_panel in range(math.cdiv(depth, SIDE)):
                in_m, in_n, m = offs < width - panel * SIDE, offs < depth - source_panel * SIDE, ()
                for across in tl.static_range(4):
                    source = (
                        grads_ptr + across * scratch.point + (panel - first_panel) * scratch.panel + block,
                        sources_ptr + across * scratch.point + source_panel * scratch.panel + block,
                        in_m, in_n, offs, count,
                    )  # fmt: skip
                    m += (accumulate(zeros, 0, math.cdiv(count, SIDE), _load_squares, source, PRECISION),)
                rows = ((split * 4 + down) * width + panel * SIDE + offs) * 3 * depth
                ptrs, taps = partials_ptr + rows[:, None] + (source_panel * SIDE + offs)[None, :], _at_taps(*m)
                mask, is_begun = in_m[:, None] & in_n[None, :], offs < tl.where(first > begin, width - panel * SIDE, 0)
                for column in tl.static_range(3):
                    so_far = tl.load(ptrs + column * depth, is_begun[:, None] & in_n[None, :], other=0)
                    tl.store(ptrs + column * depth, so_far + taps[column], mask)


@triton.jit(do_not_specialize=["splits"])
def winograd_taps_kernel(
    partials_ptr, out_ptr, finite_ptr, line, width, splits, INDEX: tl.constexpr, LANES: tl.constexpr
):
    """Sums the splits, and goes from the points down to taps. A program writes an output channel's three lines."""
    channel, each = tl.program_id(0).to(INDEX), tl.cast(line, INDEX) * width
    checksum = tl.zeros((LANES,), tl.float32)
    for start in range(0, line, LANES):
        offs = start + tl.arange(0, LANES).to(INDEX)
        sums = (tl.zeros((LANES,), tl.float32),) * 4
        for split in range(splits):
            ptrs, added = partials_ptr + split * 4 * each + channel * line + offs, ()
            for down in tl.static_range(4):
                added += (sums[down] + tl.load(ptrs + down * each, offs < line, other=0),)
            sums = added
        taps = _at_taps(*sums)
        for row in tl.static_range(3):
            tl.store(out_ptr + (channel * 3 + row) * line + offs, taps[row], offs < line)
            checksum += taps[row]
    tl.store(finite_ptr + channel, _is_finite(tl.sum(checksum)))
