"""Four passes over the input, which is divided as formulas.py says, and two merges of their parts in a fixed order."""

import triton
import triton.language as tl

from tilewright.kernels.dense.batch_norm.formulas import (
    add_tiles,
    channel_totals,
    fold,
    inverse_deviation,
    load_channels,
    load_field,
    load_transform,
    no_sums,
    place_program,
    store_moved,
    through_activation,
    tile_at,
)
from tilewright.kernels.shared.math import widen


@triton.jit(do_not_specialize=["outer", "steps"])
def batch_norm_moments(
    x_ptr,
    partials_ptr,
    outer,
    channels,
    inner,
    steps,
    FOLDS: tl.constexpr,
    BLOCK: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A part's count, mean and variance. They are summed about its first tile's mean, so that little cancels."""
    sizes, part, offs_c, first, last = place_program(outer, channels, inner, steps, BLOCK, MULTIPLES_OF_8, INDEX)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    offsets, mask, held = tile_at(first, sizes, offs_c, BLOCK)
    guess = fold(widen(tl.load(x_ptr + offsets, mask, 0))) / held
    # In the input's own type it can fill the masked lanes, which then add nothing.
    pivot = tl.where(tl.abs(guess) < float("inf"), guess, 0).to(dtype)
    centre = widen(pivot)

    sums, squares, count = no_sums(dtype, BLOCK, FOLDS), no_sums(dtype, BLOCK, FOLDS), held * 0
    for step in range(first, last):
        offsets, mask, held = tile_at(step, sizes, offs_c, BLOCK)
        centred = widen(tl.load(x_ptr + offsets, mask, pivot[None, :, None])) - centre[None, :, None]
        sums, squares = add_tiles(sums, squares, centred, centred * centred, FOLDS)
        count += held

    share = 1 / count.to(tl.float64)
    drift = channel_totals(sums, FOLDS) * share
    variance = channel_totals(squares, FOLDS) * share - drift * drift
    row_ptrs, wanted = partials_ptr + part.to(tl.int64) * 3 * sizes[1] + offs_c, offs_c < sizes[1]
    tl.store(row_ptrs, count.to(tl.float64), wanted)
    tl.store(row_ptrs + sizes[1], centre.to(tl.float64) + drift, wanted)
    tl.store(row_ptrs + sizes[1] + sizes[1], tl.where(variance < 0, 0, variance), wanted)


@triton.jit(do_not_specialize=["outer", "steps"])
def batch_norm_forward(
    x_ptr,
    y_ptr,
    mean_ptr,
    variance_ptr,
    weight_ptr,
    bias_ptr,
    eps: tl.float64,
    outer,
    channels,
    inner,
    steps,
    VALUE: tl.constexpr,
    P: tl.constexpr,
    BLOCK: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr,
    INDEX: tl.constexpr,
):
    sizes, _, offs_c, first, last = place_program(outer, channels, inner, steps, BLOCK, MULTIPLES_OF_8, INDEX)
    mean, scale, shift = load_transform(mean_ptr, variance_ptr, weight_ptr, bias_ptr, eps, offs_c, sizes[1])
    for step in range(first, last):
        offsets, mask, _held = tile_at(step, sizes, offs_c, BLOCK)
        y = (widen(tl.load(x_ptr + offsets, mask, 0)) - mean) * scale + shift
        if VALUE is not None:
            y = VALUE(y, P)
        tl.store(y_ptr + offsets, y, mask)


@triton.jit(do_not_specialize=["outer", "steps"])
def batch_norm_gradient_sums(
    grad_ptr,
    x_ptr,
    partials_ptr,
    mean_ptr,
    variance_ptr,
    weight_ptr,
    bias_ptr,
    eps: tl.float64,
    outer,
    channels,
    inner,
    steps,
    VALUE: tl.constexpr,
    BACKWARD: tl.constexpr,
    P: tl.constexpr,
    FOLDS: tl.constexpr,
    BLOCK: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr,
    INDEX: tl.constexpr,
):
    """A part's share of the weight's gradient and of the bias's."""
    sizes, part, offs_c, first, last = place_program(outer, channels, inner, steps, BLOCK, MULTIPLES_OF_8, INDEX)
    mean, scale, shift = load_transform(mean_ptr, variance_ptr, weight_ptr, bias_ptr, eps, offs_c, sizes[1])
    products, sums = no_sums(mean.dtype, BLOCK, FOLDS), no_sums(mean.dtype, BLOCK, FOLDS)
    for step in range(first, last):
        offsets, mask, _held = tile_at(step, sizes, offs_c, BLOCK)
        centred = widen(tl.load(x_ptr + offsets, mask, 0)) - mean
        grad = widen(tl.load(grad_ptr + offsets, mask, 0))
        grad = through_activation(grad, centred, scale, shift, VALUE, BACKWARD, P)
        products, sums = add_tiles(products, sums, grad * centred, grad, FOLDS)

    inverse = inverse_deviation(variance_ptr, eps, offs_c, sizes[1]).to(tl.float64)
    row_ptrs, wanted = partials_ptr + part.to(tl.int64) * 2 * sizes[1] + offs_c, offs_c < sizes[1]
    tl.store(row_ptrs, channel_totals(products, FOLDS) * inverse, wanted)
    tl.store(row_ptrs + sizes[1], channel_totals(sums, FOLDS), wanted)


@triton.jit(do_not_specialize=["outer", "steps"])
def batch_norm_input_gradient(
    grad_ptr,
    x_ptr,
    dx_ptr,
    grad_weight_ptr,
    grad_bias_ptr,
    share: tl.float64,
    mean_ptr,
    variance_ptr,
    weight_ptr,
    bias_ptr,
    eps: tl.float64,
    outer,
    channels,
    inner,
    steps,
    VALUE: tl.constexpr,
    BACKWARD: tl.constexpr,
    P: tl.constexpr,
    BLOCK: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr,
    INDEX: tl.constexpr,
):
    """`share` is one over the count of a channel's values. Without the two sums, the statistics are constants."""
    sizes, _, offs_c, first, last = place_program(outer, channels, inner, steps, BLOCK, MULTIPLES_OF_8, INDEX)
    mean, scale, shift = load_transform(mean_ptr, variance_ptr, weight_ptr, bias_ptr, eps, offs_c, sizes[1])
    if grad_weight_ptr is not None:
        each = tl.full([], share, mean.dtype)
        inverse = inverse_deviation(variance_ptr, eps, offs_c, sizes[1])
        slope = (load_channels(grad_weight_ptr, offs_c, sizes[1]) * each * inverse)[None, :, None]
        level = (load_channels(grad_bias_ptr, offs_c, sizes[1]) * each)[None, :, None]
    for step in range(first, last):
        offsets, mask, _held = tile_at(step, sizes, offs_c, BLOCK)
        grad = widen(tl.load(grad_ptr + offsets, mask, 0))
        if grad_weight_ptr is not None or BACKWARD is not None:
            centred = widen(tl.load(x_ptr + offsets, mask, 0)) - mean
            grad = through_activation(grad, centred, scale, shift, VALUE, BACKWARD, P)
            if grad_weight_ptr is not None:
                grad = grad - level - centred * slope
        tl.store(dx_ptr + offsets, grad * scale, mask)


@triton.jit(do_not_specialize=["parts"])
def batch_norm_merge_moments(
    partials_ptr,
    count_ptr,
    mean_ptr,
    variance_ptr,
    old_mean_ptr,
    old_variance_ptr,
    new_mean_ptr,
    new_variance_ptr,
    momentum_ptr,
    momentum: tl.float64,
    parts,
    channels,
    PARTS: tl.constexpr,
    CHANNELS: tl.constexpr,
):
    """The whole's moments and, if old running statistics are given, new ones. `momentum_ptr` overrides `momentum`."""
    offs_c = tl.program_id(0).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    wanted = offs_c < channels
    count = tl.zeros([CHANNELS], tl.float64)
    total, spread = count, count
    for start in range(0, parts, PARTS):
        counts = load_field(partials_ptr, start, parts, channels, offs_c, 0, 3, PARTS)
        count += tl.sum(counts, 0)
        total += tl.sum(counts * load_field(partials_ptr, start, parts, channels, offs_c, 1, 3, PARTS), 0)
    mean = total / tl.maximum(count, 1)
    for start in range(0, parts, PARTS):
        counts = load_field(partials_ptr, start, parts, channels, offs_c, 0, 3, PARTS)
        gaps = load_field(partials_ptr, start, parts, channels, offs_c, 1, 3, PARTS) - mean[None, :]
        variances = load_field(partials_ptr, start, parts, channels, offs_c, 2, 3, PARTS)
        spread += tl.sum(counts * variances + counts * gaps * gaps, 0)

    tl.store(mean_ptr + offs_c, mean, wanted)
    tl.store(variance_ptr + offs_c, spread / tl.maximum(count, 1), wanted)
    if count_ptr is not None:
        tl.store(count_ptr + offs_c, count, wanted)
    if old_mean_ptr is not None:
        if momentum_ptr is not None:
            rate = tl.load(momentum_ptr).to(tl.float64)
        else:
            rate = tl.full([], momentum, tl.float64)
        unbiased = spread / tl.maximum(count - 1, 1)
        store_moved(old_mean_ptr + offs_c, new_mean_ptr + offs_c, mean, rate, count > 0, wanted)
        store_moved(old_variance_ptr + offs_c, new_variance_ptr + offs_c, unbiased, rate, count > 1, wanted)


@triton.jit(do_not_specialize=["parts"])
def batch_norm_merge_sums(
    partials_ptr, grad_weight_ptr, grad_bias_ptr, parts, channels, PARTS: tl.constexpr, CHANNELS: tl.constexpr
):
    offs_c = tl.program_id(0).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    products, sums = tl.zeros([CHANNELS], tl.float64), tl.zeros([CHANNELS], tl.float64)
    for start in range(0, parts, PARTS):
        products += tl.sum(load_field(partials_ptr, start, parts, channels, offs_c, 0, 2, PARTS), 0)
        sums += tl.sum(load_field(partials_ptr, start, parts, channels, offs_c, 1, 2, PARTS), 0)
    tl.store(grad_weight_ptr + offs_c, products, offs_c < channels)
    tl.store(grad_bias_ptr + offs_c, sums, offs_c < channels)
