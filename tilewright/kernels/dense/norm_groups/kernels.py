"""Group norm of (samples, channels, pixels), where either the channels or the pixels are adjacent.

Each direction has three steps. Tiles are summed for each channel, into planes of (samples, splits, channels). A program
for each group merges those, and writes its answer for each of its channels. Then tiles are mapped. So no kernel that
reads the images knows of groups, and any number of channels in a group gets wide loads.
"""

import triton
import triton.language as tl

from tilewright.kernels.dense.norm.formulas import (
    average,
    input_gradient,
    load_statistics,
    shift_and_scale,
    standardized,
    store_statistics,
)
from tilewright.kernels.shared.math import cdiv, widen


@triton.jit
def _locate(channels, pixels, TILE: tl.constexpr, INDEX: tl.constexpr):
    """This program's sample, split of the pixels and channels, then its tile's offsets and mask."""
    BLOCK_CHANNELS: tl.constexpr = TILE[0]
    BLOCK_PIXELS: tl.constexpr = TILE[1]
    program = tl.program_id(0).to(INDEX)
    blocks, splits = cdiv(channels, BLOCK_CHANNELS), cdiv(pixels, BLOCK_PIXELS)
    sample = program // blocks // splits
    # Programs follow the order of memory.
    if TILE[2]:
        block, split = program % blocks, program // blocks % splits
    else:
        block, split = program // splits % blocks, program % splits
    offs_c = block * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)
    offs_p = split * BLOCK_PIXELS + tl.arange(0, BLOCK_PIXELS)
    offs = offs_c[:, None] + offs_p[None, :] * channels if TILE[2] else offs_c[:, None] * pixels + offs_p[None, :]
    mask = (offs_c < channels)[:, None] & (offs_p < pixels)[None, :]
    return sample, split, offs_c, sample * channels * pixels + offs, mask


@triton.jit(do_not_specialize=["plane"])
def channel_moments(x_ptr, parts_ptr, channels, pixels, plane, TILE: tl.constexpr, INDEX: tl.constexpr):
    """`TILE` is its channels, its pixels, whether channels are adjacent, and whether any pixels are masked."""
    sample, split, offs_c, offs, mask = _locate(channels, pixels, TILE, INDEX)
    x = widen(tl.load(x_ptr + offs, mask, 0))
    pivot = average(tl.sum(x, 1), tl.minimum(pixels - split * TILE[1], TILE[1]))
    x -= pivot[:, None]
    if TILE[3]:
        x = tl.where(mask, x, 0)
    ptrs = parts_ptr + (sample * cdiv(pixels, TILE[1]) + split) * channels + offs_c
    tl.store(ptrs, pivot, offs_c < channels)
    tl.store(ptrs + plane, tl.sum(x, 1), offs_c < channels)
    tl.store(ptrs + plane + plane, tl.sum(x * x, 1), offs_c < channels)


@triton.jit
def _group_parts(step, channels, members, splits, BLOCK_SPLITS: tl.constexpr, BLOCK_MEMBERS: tl.constexpr):
    """One tile of this program's group: its splits and its channels, then its offsets in a plane and its mask."""
    first = tl.program_id(0).to(step.dtype) * members
    blocks = cdiv(members, BLOCK_MEMBERS)
    offs_s = (step // blocks * BLOCK_SPLITS + tl.arange(0, BLOCK_SPLITS))[:, None]
    offs_m = (step % blocks * BLOCK_MEMBERS + tl.arange(0, BLOCK_MEMBERS))[None, :]
    offs_c = first % channels + offs_m
    return (
        offs_s,
        offs_c,
        (first // channels * splits + offs_s) * channels + offs_c,
        (offs_s < splits) & (offs_m < members),
    )


@triton.jit(do_not_specialize=["plane", "count"])
def group_statistics(
    parts_ptr,
    statistics_ptr,
    channels,
    pixels,
    members,
    plane,
    count,
    eps: tl.float64,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """`members` are the channels of a group. The parts are few, so they are merged in float64."""
    dtype: tl.constexpr = statistics_ptr.dtype.element_ty
    splits = cdiv(pixels, BLOCK_PIXELS)
    steps = tl.cast(cdiv(splits, BLOCK_SPLITS) * cdiv(members, BLOCK_MEMBERS), INDEX)
    size = tl.cast(members, INDEX) * pixels
    total = tl.zeros((), tl.float64)
    for step in range(steps):
        offs_s, _, offs, mask = _group_parts(
            tl.cast(step, INDEX), channels, members, splits, BLOCK_SPLITS, BLOCK_MEMBERS
        )
        held = tl.minimum(pixels - offs_s * BLOCK_PIXELS, BLOCK_PIXELS)
        total += tl.sum(tl.load(parts_ptr + offs, mask, 0).to(tl.float64) * held)
    pivot = average(total, size).to(dtype)
    total, squares = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    for step in range(steps):
        offs_s, _, offs, mask = _group_parts(
            tl.cast(step, INDEX), channels, members, splits, BLOCK_SPLITS, BLOCK_MEMBERS
        )
        held = tl.minimum(pixels - offs_s * BLOCK_PIXELS, BLOCK_PIXELS)
        gap = tl.where(mask, tl.load(parts_ptr + offs, mask, 0).to(tl.float64) - pivot, 0)
        own_total = tl.load(parts_ptr + plane + offs, mask, 0).to(tl.float64)
        own_squares = tl.load(parts_ptr + plane + plane + offs, mask, 0).to(tl.float64)
        total += tl.sum(own_total + held * gap)
        squares += tl.sum(own_squares + gap * (2 * own_total + held * gap))
    shift, scale = shift_and_scale(total, squares, size, eps)
    first = tl.program_id(0).to(INDEX) * members
    for start in range(0, tl.cast(members, INDEX), BLOCK_MEMBERS):
        offs_m = start + tl.arange(0, BLOCK_MEMBERS)
        store_statistics(statistics_ptr, count, first + offs_m, offs_m < members, (pivot, shift, scale), True)


@triton.jit
def weighted_channels(x, weight_ptr, offs_c, channels):
    if weight_ptr is not None:
        x *= tl.load(weight_ptr + offs_c, offs_c < channels, 0).to(x.dtype)[:, None]
    return x


@triton.jit(do_not_specialize=["count"])
def group_norm_forward(
    x_ptr, weight_ptr, bias_ptr, statistics_ptr, y_ptr, channels, pixels, count, TILE: tl.constexpr, INDEX: tl.constexpr
):
    sample, _, offs_c, offs, mask = _locate(channels, pixels, TILE, INDEX)
    statistics = load_statistics(statistics_ptr, count, sample * channels + offs_c, offs_c < channels, True)
    y = weighted_channels(
        standardized(widen(tl.load(x_ptr + offs, mask, 0)), statistics, True), weight_ptr, offs_c, channels
    )
    if bias_ptr is not None:
        y += tl.load(bias_ptr + offs_c, offs_c < channels, 0).to(y.dtype)[:, None]
    tl.store(y_ptr + offs, y, mask)


@triton.jit(do_not_specialize=["count"])
def channel_gradient_sums(
    grad_ptr,
    x_ptr,
    statistics_ptr,
    weight_parts_ptr,
    bias_parts_ptr,
    channels,
    pixels,
    count,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
):
    """The parts of the parameters' gradients. The input's gradient is made from the same sums."""
    sample, split, offs_c, offs, mask = _locate(channels, pixels, TILE, INDEX)
    statistics = load_statistics(statistics_ptr, count, sample * channels + offs_c, offs_c < channels, True)
    grad = widen(tl.load(grad_ptr + offs, mask, 0))
    unit = standardized(widen(tl.load(x_ptr + offs, mask, 0)), statistics, True)
    part = (sample * cdiv(pixels, TILE[1]) + split) * channels + offs_c
    tl.store(weight_parts_ptr + part, tl.sum(grad * unit, 1), offs_c < channels)
    tl.store(bias_parts_ptr + part, tl.sum(grad, 1), offs_c < channels)


@triton.jit(do_not_specialize=["count"])
def group_gradient_means(
    weight_parts_ptr,
    bias_parts_ptr,
    weight_ptr,
    means_ptr,
    channels,
    pixels,
    members,
    count,
    BLOCK_PIXELS: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
    BLOCK_MEMBERS: tl.constexpr,
    INDEX: tl.constexpr,
):
    splits = cdiv(pixels, BLOCK_PIXELS)
    total, products = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    for step in range(tl.cast(cdiv(splits, BLOCK_SPLITS) * cdiv(members, BLOCK_MEMBERS), INDEX)):
        _, offs_c, offs, mask = _group_parts(
            tl.cast(step, INDEX), channels, members, splits, BLOCK_SPLITS, BLOCK_MEMBERS
        )
        own_total = tl.load(bias_parts_ptr + offs, mask, 0).to(tl.float64)
        own_products = tl.load(weight_parts_ptr + offs, mask, 0).to(tl.float64)
        if weight_ptr is not None:
            weight = tl.load(weight_ptr + tl.broadcast_to(offs_c, mask.shape), mask, 0).to(tl.float64)
            own_total, own_products = own_total * weight, own_products * weight
        total, products = total + tl.sum(own_total), products + tl.sum(own_products)
    size = tl.cast(members, INDEX) * pixels
    first = tl.program_id(0).to(INDEX) * members
    for start in range(0, tl.cast(members, INDEX), BLOCK_MEMBERS):
        offs_m = start + tl.arange(0, BLOCK_MEMBERS)
        tl.store(means_ptr + first + offs_m, average(total, size), offs_m < members)
        tl.store(means_ptr + count + first + offs_m, average(products, size), offs_m < members)


@triton.jit(do_not_specialize=["count"])
def group_norm_backward(
    grad_ptr,
    x_ptr,
    weight_ptr,
    statistics_ptr,
    means_ptr,
    dx_ptr,
    channels,
    pixels,
    count,
    TILE: tl.constexpr,
    INDEX: tl.constexpr,
):
    sample, _, offs_c, offs, mask = _locate(channels, pixels, TILE, INDEX)
    own = sample * channels + offs_c
    statistics = load_statistics(statistics_ptr, count, own, offs_c < channels, True)
    mean, overlap = (
        tl.load(means_ptr + own, offs_c < channels, 0),
        tl.load(means_ptr + count + own, offs_c < channels, 0),
    )
    weighted = weighted_channels(widen(tl.load(grad_ptr + offs, mask, 0)), weight_ptr, offs_c, channels)
    unit = standardized(widen(tl.load(x_ptr + offs, mask, 0)), statistics, True)
    tl.store(dx_ptr + offs, input_gradient(weighted, unit, mean, overlap, statistics[2], True), mask)
