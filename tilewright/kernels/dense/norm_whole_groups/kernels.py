"""Group norm of contiguous images in one launch. A program passes over its group while that stays in cache."""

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
from tilewright.kernels.dense.norm_groups.kernels import weighted_channels
from tilewright.kernels.shared.math import widen


@triton.jit
def _place(first, offs_m, offs_p, members, pixels):
    mask = (offs_m < members)[:, None] & (offs_p < pixels)[None, :]
    return (first + offs_m)[:, None] * pixels + offs_p[None, :], mask


@triton.jit
def _group_statistics(x_ptr, size, eps, dtype: tl.constexpr, BLOCK: tl.constexpr):
    """Of `size` adjacent values. Each result is a tile of one element."""
    total = tl.zeros([1], tl.float64)
    for start in range(0, size, BLOCK):
        offs = start + tl.arange(0, BLOCK).to(size.dtype)
        total += tl.sum(widen(tl.load(x_ptr + offs, offs < size, 0)))
    pivot = average(total.to(dtype), size)
    total, squares = tl.zeros([1], tl.float64), tl.zeros([1], tl.float64)
    for start in range(0, size, BLOCK):
        offs = start + tl.arange(0, BLOCK).to(size.dtype)
        x = widen(tl.load(x_ptr + offs, offs < size, 0)) - pivot
        # Only the last tile pays for the mask.
        if size - start < BLOCK:
            last = tl.where(offs < size, x, 0)
            total, squares = total + tl.sum(last), squares + tl.sum(last * last)
        else:
            total, squares = total + tl.sum(x), squares + tl.sum(x * x)
    shift, scale = shift_and_scale(total.to(dtype), squares.to(dtype), size, eps)
    return pivot, shift, scale


@triton.jit(do_not_specialize=["count"])
def whole_group_forward(
    x_ptr,
    weight_ptr,
    bias_ptr,
    statistics_ptr,
    y_ptr,
    channels,
    pixels,
    members,
    count,
    eps: tl.float64,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    INDEX: tl.constexpr,
):
    dtype: tl.constexpr = statistics_ptr.dtype.element_ty
    first = tl.program_id(0).to(INDEX) * members
    size = tl.cast(members, INDEX) * pixels
    statistics = _group_statistics(x_ptr + first * pixels, size, eps, dtype, BLOCK_MEMBERS * BLOCK_PIXELS)
    channel = first % channels
    for member in range(0, tl.cast(members, INDEX), BLOCK_MEMBERS):
        offs_m = member + tl.arange(0, BLOCK_MEMBERS)
        store_statistics(statistics_ptr, count, first + offs_m, offs_m < members, statistics, True)
        for start in range(0, tl.cast(pixels, INDEX), BLOCK_PIXELS):
            offs, mask = _place(first, offs_m, start + tl.arange(0, BLOCK_PIXELS), members, pixels)
            unit = standardized(widen(tl.load(x_ptr + offs, mask, 0)), statistics, True)
            y = weighted_channels(unit, weight_ptr, channel + offs_m, channel + members)
            if bias_ptr is not None:
                y += tl.load(bias_ptr + channel + offs_m, offs_m < members, 0).to(dtype)[:, None]
            tl.store(y_ptr + offs, y, mask)


@triton.jit(do_not_specialize=["count"])
def whole_group_backward(
    grad_ptr,
    x_ptr,
    weight_ptr,
    statistics_ptr,
    dx_ptr,
    weight_parts_ptr,
    bias_parts_ptr,
    channels,
    pixels,
    members,
    count,
    BLOCK_MEMBERS: tl.constexpr,
    BLOCK_PIXELS: tl.constexpr,
    INDEX: tl.constexpr,
):
    """Writes each sample's part of the parameters' gradients."""
    dtype: tl.constexpr = statistics_ptr.dtype.element_ty
    first = tl.program_id(0).to(INDEX) * members
    channel, own = first % channels, first + tl.arange(0, 1)
    statistics = load_statistics(statistics_ptr, count, own, own < count, True)
    total, products = tl.zeros([1], tl.float64), tl.zeros([1], tl.float64)
    for member in range(0, tl.cast(members, INDEX), BLOCK_MEMBERS):
        offs_m = member + tl.arange(0, BLOCK_MEMBERS)
        dweight, dbias = tl.zeros([BLOCK_MEMBERS], tl.float64), tl.zeros([BLOCK_MEMBERS], tl.float64)
        for start in range(0, tl.cast(pixels, INDEX), BLOCK_PIXELS):
            offs, mask = _place(first, offs_m, start + tl.arange(0, BLOCK_PIXELS), members, pixels)
            grad = widen(tl.load(grad_ptr + offs, mask, 0))
            dweight += tl.sum(grad * standardized(widen(tl.load(x_ptr + offs, mask, 0)), statistics, True), 1)
            dbias += tl.sum(grad, 1)
        tl.store(weight_parts_ptr + first + offs_m, dweight, offs_m < members)
        tl.store(bias_parts_ptr + first + offs_m, dbias, offs_m < members)
        total += tl.sum(weighted_channels(dbias[:, None], weight_ptr, channel + offs_m, channel + members))
        products += tl.sum(weighted_channels(dweight[:, None], weight_ptr, channel + offs_m, channel + members))
    size = tl.cast(members, INDEX) * pixels
    mean, overlap = average(total.to(dtype), size), average(products.to(dtype), size)
    for member in range(0, tl.cast(members, INDEX), BLOCK_MEMBERS):
        offs_m = member + tl.arange(0, BLOCK_MEMBERS)
        for start in range(0, tl.cast(pixels, INDEX), BLOCK_PIXELS):
            offs, mask = _place(first, offs_m, start + tl.arange(0, BLOCK_PIXELS), members, pixels)
            grad = widen(tl.load(grad_ptr + offs, mask, 0))
            weighted = weighted_channels(grad, weight_ptr, channel + offs_m, channel + members)
            unit = standardized(widen(tl.load(x_ptr + offs, mask, 0)), statistics, True)
            tl.store(dx_ptr + offs, input_gradient(weighted, unit, mean, overlap, statistics[2], True), mask)
