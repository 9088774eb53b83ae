"""The four passes that batch norm and group norm make over their input: two that sum channels, and two that map.

The input is dense, and is seen as (samples, outer, channels, inner). To batch norm, NCHW images are (1, N, C, H * W)
and channels-last ones (1, N * H * W, C, 1). To group norm they are (N, 1, C, H * W) and (N, H * W, C, 1). A program
owns a block of channels and one part of their values in a sample, which is a run of tiles. Tiles cut across groups, so
groups of any size get wide loads.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.dense.norm.formulas import Statistics, inverse_deviation, load_statistics
from tilewright.kernels.dense.norm.partials import Moments, store_moments
from tilewright.kernels.shared import math
from tilewright.kernels.shared.math import widen
from tilewright.runtime.spec import Spec


class Extent(NamedTuple):
    """Of a sample, or of a tile."""

    outer: Any
    channels: Any
    inner: Any


class Terms(NamedTuple):
    """What each channel is normalised by. Batch norm gives a mean and a variance for each channel.

    Group norm gives `statistics` of shape (samples, 3, groups), for groups of `members` channels.
    """

    weight: Spec | None
    bias: Spec | None
    mean: Spec | None = None
    variance: Spec | None = None
    statistics: Spec | None = None
    members: int = 1


class Work(NamedTuple):
    """A program's channels, and the range of its steps. Parts are numbered through all the samples."""

    sizes: Extent
    sample: Any
    part: Any
    offs_c: Any
    in_c: Any
    first: Any
    stop: Any


@triton.jit
def _program_work(outer, widths, steps, BLOCK: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, INDEX: tl.constexpr):
    if MULTIPLES_OF_8 is not None:
        widths = math.assume_multiples_of_8(widths, MULTIPLES_OF_8, 0)
    channels, inner = widths
    sizes = Extent(tl.cast(outer, INDEX), tl.cast(channels, INDEX), tl.cast(inner, INDEX))
    tiles = math.cdiv(sizes.outer, BLOCK.outer) * math.cdiv(sizes.inner, BLOCK.inner)
    program, channel_blocks = tl.program_id(0).to(INDEX), math.cdiv(sizes.channels, BLOCK.channels)
    part, parts = program // channel_blocks, math.cdiv(tiles, steps)
    offs_c = program % channel_blocks * BLOCK.channels + tl.arange(0, BLOCK.channels)
    first = part % parts * steps
    return Work(sizes, part // parts, part, offs_c, offs_c < sizes.channels, first, tl.minimum(first + steps, tiles))


@triton.jit
def _tile_at(step, work, BLOCK: tl.constexpr, LAYERS: tl.constexpr = 1):
    """The tile's offsets and mask, and how many values of each channel it holds. Its outer side is cut into layers."""
    outer, channels, inner = work.sizes
    inner_blocks = math.cdiv(inner, BLOCK.inner)
    first_o, first_i = step // inner_blocks * BLOCK.outer, step % inner_blocks * BLOCK.inner
    ROWS: tl.constexpr = BLOCK.outer // LAYERS
    offs_o = first_o + ROWS * tl.arange(0, LAYERS)[:, None, None, None] + tl.arange(0, ROWS)[:, None, None]
    offs_c = work.offs_c[None, :, None]
    offs_i = (first_i + tl.arange(0, BLOCK.inner))[None, None, :]
    offsets = ((work.sample * outer + offs_o) * channels + offs_c) * inner + offs_i
    mask = (offs_o < outer) & (offs_c < channels) & (offs_i < inner)
    return offsets, mask, tl.minimum(outer - first_o, BLOCK.outer) * tl.minimum(inner - first_i, BLOCK.inner)


@triton.jit
def _no_sums(dtype: tl.constexpr, BLOCK: tl.constexpr, LAYERS: tl.constexpr):
    """Of the shape of one layer."""
    # Triton 3.6 does not take the items of a constant tuple as a shape.
    OUTER: tl.constexpr = BLOCK.outer // LAYERS
    CHANNELS: tl.constexpr = BLOCK.channels
    INNER: tl.constexpr = BLOCK.inner
    return widen(tl.zeros([OUTER, CHANNELS, INNER], dtype))


@triton.jit
def _sum_channels(values):
    return tl.sum(tl.sum(values, 0), 1)


@triton.jit
def _load_channels(ptr, work):
    return widen(tl.load(ptr + work.offs_c, work.in_c, 1))


@triton.jit
def _load_statistics(terms, eps, work):
    if terms.statistics is None:
        mean, variance = _load_channels(terms.mean, work), _load_channels(terms.variance, work)
        statistics = Statistics(mean, tl.zeros_like(mean), inverse_deviation(variance, eps))
    else:
        groups = work.sizes.channels // terms.members
        of_sample = terms.statistics + work.sample * 3 * groups
        statistics = load_statistics(of_sample, groups, work.offs_c // terms.members, work.in_c, True)
    return statistics


@triton.jit
def _load_affine(terms, statistics, work):
    """The terms of `(x - pivot) * gain + offset`. Folding the pivot into the offset would lose a small variance."""
    gain, offset = statistics.scale, tl.zeros_like(statistics.scale)
    if terms.weight is not None:
        gain *= _load_channels(terms.weight, work)
    if terms.bias is not None:
        offset = _load_channels(terms.bias, work).to(gain.dtype)
    if terms.statistics is not None:
        offset -= statistics.shift * gain
    return statistics.pivot[None, :, None], gain[None, :, None], offset[None, :, None]


@triton.jit
def _through_activation(grad, centred, gain, offset, VALUE: tl.constexpr, BACKWARD: tl.constexpr, P: tl.constexpr):
    """The activation's input is computed again, which is cheaper than a load. VALUE is given if BACKWARD reads it."""
    if BACKWARD is not None:
        saved = centred * gain + offset
        if VALUE is not None:
            saved = VALUE(saved, P)
        grad = BACKWARD(grad, saved, P)
    return grad


@triton.jit(do_not_specialize=["outer", "steps"])
def channel_moments_kernel(
    x_ptr, partials_ptr, outer, widths, steps,
    LAYERS: tl.constexpr, BLOCK: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    """A part is summed about its first tile's mean, so that little cancels."""
    work = _program_work(outer, widths, steps, BLOCK, MULTIPLES_OF_8, INDEX)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    offsets, mask, held = _tile_at(work.first, work, BLOCK, LAYERS)
    guess = _sum_channels(tl.sum(widen(tl.load(x_ptr + offsets, mask, 0)), 0)) / held
    # In the input's own type it can fill the masked lanes, which then add nothing.
    filler = tl.where(tl.abs(guess) < float("inf"), guess, 0).to(dtype)
    pivot = widen(filler)
    sums, squares, count = _no_sums(dtype, BLOCK, LAYERS), _no_sums(dtype, BLOCK, LAYERS), held * 0
    for step in range(work.first, work.stop):
        offsets, mask, held = _tile_at(step, work, BLOCK, LAYERS)
        centred = widen(tl.load(x_ptr + offsets, mask, filler[None, :, None])) - pivot[None, :, None]
        sums, squares = sums + tl.sum(centred, 0), squares + tl.sum(centred * centred, 0)
        count += held
    moments = Moments(count, pivot, _sum_channels(sums).to(tl.float64), _sum_channels(squares).to(tl.float64))
    store_moments(partials_ptr, work.part, work.sizes.channels, work.offs_c, moments)


@triton.jit(do_not_specialize=["outer", "steps"])
def channel_norm_forward_kernel(
    x_ptr, y_ptr, terms, eps: tl.float64, outer, widths, steps, VALUE: tl.constexpr, P: tl.constexpr,
    BLOCK: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    work = _program_work(outer, widths, steps, BLOCK, MULTIPLES_OF_8, INDEX)
    pivot, gain, offset = _load_affine(terms, _load_statistics(terms, eps, work), work)
    for step in range(work.first, work.stop):
        offsets, mask, _held = _tile_at(step, work, BLOCK)
        y = (widen(tl.load(x_ptr + offsets, mask, 0)) - pivot) * gain + offset
        if VALUE is not None:
            y = VALUE(y, P)
        tl.store(y_ptr + offsets, y, mask)


@triton.jit(do_not_specialize=["outer", "steps"])
def channel_gradient_sums_kernel(
    grad_ptr, x_ptr, partials, terms, eps: tl.float64, outer, widths, steps,
    VALUE: tl.constexpr, BACKWARD: tl.constexpr, P: tl.constexpr,
    LAYERS: tl.constexpr, BLOCK: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    work = _program_work(outer, widths, steps, BLOCK, MULTIPLES_OF_8, INDEX)
    statistics = _load_statistics(terms, eps, work)
    pivot, gain, offset = _load_affine(terms, statistics, work)
    products, grads = _no_sums(pivot.dtype, BLOCK, LAYERS), _no_sums(pivot.dtype, BLOCK, LAYERS)
    for step in range(work.first, work.stop):
        offsets, mask, _held = _tile_at(step, work, BLOCK, LAYERS)
        centred = widen(tl.load(x_ptr + offsets, mask, 0)) - pivot
        grad = widen(tl.load(grad_ptr + offsets, mask, 0))
        grad = _through_activation(grad, centred, gain, offset, VALUE, BACKWARD, P)
        products, grads = products + tl.sum(grad * centred, 0), grads + tl.sum(grad, 0)
    product_totals, grad_totals = _sum_channels(products).to(tl.float64), _sum_channels(grads).to(tl.float64)
    if terms.statistics is not None:
        product_totals -= statistics.shift * grad_totals
    offs = work.part.to(tl.int64) * work.sizes.channels + work.offs_c
    tl.store(partials.products + offs, product_totals * statistics.scale, work.in_c)
    tl.store(partials.grads + offs, grad_totals, work.in_c)


@triton.jit(do_not_specialize=["outer", "steps"])
def channel_norm_backward_kernel(
    grad_ptr, x_ptr, dx_ptr, sums, share: tl.float64, terms, eps: tl.float64, outer, widths, steps,
    VALUE: tl.constexpr, BACKWARD: tl.constexpr, P: tl.constexpr,
    BLOCK: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, INDEX: tl.constexpr,
):  # fmt: skip
    work = _program_work(outer, widths, steps, BLOCK, MULTIPLES_OF_8, INDEX)
    statistics = _load_statistics(terms, eps, work)
    pivot, gain, offset = _load_affine(terms, statistics, work)
    if sums is not None:
        each = tl.full([], share, pivot.dtype)
        group = work.sample * (work.sizes.channels // terms.members) + work.offs_c // terms.members
        slope = (tl.load(sums.products + group, work.in_c, 0) * each * statistics.scale)[None, :, None]
        level = (tl.load(sums.grads + group, work.in_c, 0) * each)[None, :, None]
        if terms.statistics is not None:
            # A group's channels have different weights, so its sums hold them already.
            level -= statistics.shift[None, :, None] * slope
            weight, gain = tl.full(gain.shape, 1, gain.dtype), statistics.scale[None, :, None]
            if terms.weight is not None:
                weight *= _load_channels(terms.weight, work)[None, :, None]
    for step in range(work.first, work.stop):
        offsets, mask, _held = _tile_at(step, work, BLOCK)
        grad = widen(tl.load(grad_ptr + offsets, mask, 0))
        if sums is not None or BACKWARD is not None:
            centred = widen(tl.load(x_ptr + offsets, mask, 0)) - pivot
            grad = _through_activation(grad, centred, gain, offset, VALUE, BACKWARD, P)
        if terms.statistics is not None:
            grad *= weight
        if sums is not None:
            grad = grad - level - centred * slope
        tl.store(dx_ptr + offsets, grad * gain, mask)
