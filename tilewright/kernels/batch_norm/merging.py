"""Kernels that merge the parts of a channel, in float64 and in a fixed order."""

import triton
import triton.language as tl


@triton.jit
def _load_field(
    partials_ptr, start, parts, channels, offs_c, FIELD: tl.constexpr, FIELDS: tl.constexpr, PARTS: tl.constexpr
):
    offs_p = (start + tl.arange(0, PARTS)).to(tl.int64)[:, None]
    mask = (offs_p < parts) & (offs_c[None, :] < channels)
    return tl.load(partials_ptr + (offs_p * FIELDS + FIELD) * channels + offs_c[None, :], mask, 0)


@triton.jit
def _store_moved(old_ptrs, new_ptrs, value, momentum, moves, wanted):
    old = tl.load(old_ptrs, wanted, 0).to(tl.float64)
    new = tl.where(moves, momentum * value + (1 - momentum) * old, old)
    if new_ptrs.dtype.element_ty != tl.float64:
        new = new.to(tl.float32)
    tl.store(new_ptrs, new, wanted)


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
        counts = _load_field(partials_ptr, start, parts, channels, offs_c, 0, 3, PARTS)
        count += tl.sum(counts, 0)
        total += tl.sum(counts * _load_field(partials_ptr, start, parts, channels, offs_c, 1, 3, PARTS), 0)
    mean = total / tl.maximum(count, 1)
    for start in range(0, parts, PARTS):
        counts = _load_field(partials_ptr, start, parts, channels, offs_c, 0, 3, PARTS)
        gaps = _load_field(partials_ptr, start, parts, channels, offs_c, 1, 3, PARTS) - mean[None, :]
        variances = _load_field(partials_ptr, start, parts, channels, offs_c, 2, 3, PARTS)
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
        _store_moved(old_mean_ptr + offs_c, new_mean_ptr + offs_c, mean, rate, count > 0, wanted)
        _store_moved(old_variance_ptr + offs_c, new_variance_ptr + offs_c, unbiased, rate, count > 1, wanted)


@triton.jit(do_not_specialize=["parts"])
def batch_norm_merge_sums(
    partials_ptr, grad_weight_ptr, grad_bias_ptr, parts, channels, PARTS: tl.constexpr, CHANNELS: tl.constexpr
):
    offs_c = tl.program_id(0).to(tl.int64) * CHANNELS + tl.arange(0, CHANNELS)
    products, sums = tl.zeros([CHANNELS], tl.float64), tl.zeros([CHANNELS], tl.float64)
    for start in range(0, parts, PARTS):
        products += tl.sum(_load_field(partials_ptr, start, parts, channels, offs_c, 0, 2, PARTS), 0)
        sums += tl.sum(_load_field(partials_ptr, start, parts, channels, offs_c, 1, 2, PARTS), 0)
    tl.store(grad_weight_ptr + offs_c, products, offs_c < channels)
    tl.store(grad_bias_ptr + offs_c, sums, offs_c < channels)
