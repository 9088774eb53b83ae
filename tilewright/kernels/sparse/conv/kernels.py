"""Sparse convolution as an implicit GEMM whose rows are gathered. Features are contiguous (sites, channels)."""

import triton
import triton.language as tl

from tilewright.kernels.shared.dot import accumulate, share_of_steps, zeros_for
from tilewright.kernels.shared.epilogue import activate_and_store
from tilewright.kernels.shared.math import assume_multiples_of_8, cdiv


@triton.jit
def _load_tap(source, step):
    x_ptr, w_ptrs, w_strides, sources_ptrs, taps_ptr, depth, in_n, offs_k = source
    chunks = cdiv(depth, offs_k.shape[0])
    slot = step // chunks
    channels = (step - slot * chunks) * offs_k.shape[0] + offs_k
    rows = tl.load(sources_ptrs + slot * sources_ptrs.shape[0])
    x_ptrs = x_ptr + (tl.maximum(rows, 0).to(offs_k.dtype) * depth)[:, None] + channels[None, :]
    features = tl.load(x_ptrs, (rows >= 0)[:, None] & (channels < depth)[None, :], other=0)
    w_ptrs += tl.load(taps_ptr + slot).to(offs_k.dtype) * w_strides[1] + channels[:, None] * w_strides[2]
    return features, tl.load(w_ptrs, (channels < depth)[:, None] & in_n[None, :], other=0)


@triton.jit(do_not_specialize=["sites", "taps"])
def sparse_conv_kernel(
    x_ptr, w_ptr, bias_ptr, out_ptr, pre_ptr, sources_ptr, taps_ptr, used_ptr, order_ptr, w_strides,
    sites, taps, depth, width,
    ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program computes one tile of a `neighbours.launcher.Table`. The weight is (width, taps, depth)."""
    if MULTIPLES_OF_8 is not None:
        depth, width = assume_multiples_of_8((depth, width), MULTIPLES_OF_8, 0)
        w_strides = assume_multiples_of_8(w_strides, MULTIPLES_OF_8, 2)
    tiles_n = cdiv(width, BLOCK_N)
    program = tl.program_id(0).to(INDEX)
    tile = program // tiles_n
    offs_n = program % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    in_n = offs_n < width
    source = (
        x_ptr, w_ptr + offs_n[None, :] * w_strides[0], w_strides,
        sources_ptr + tile * taps * BLOCK_M + tl.arange(0, BLOCK_M), taps_ptr + tile * taps,
        depth, in_n, tl.arange(0, BLOCK_K).to(INDEX),
    )  # fmt: skip
    steps = tl.load(used_ptr + tile) * cdiv(depth, BLOCK_K)
    acc = accumulate(zeros_for(x_ptr.dtype.element_ty, BLOCK_M, BLOCK_N), 0, steps, _load_tap, source, PRECISION)
    if bias_ptr is not None:
        acc += tl.load(bias_ptr + offs_n, in_n, other=0).to(acc.dtype)[None, :]
    places = tile * BLOCK_M + tl.arange(0, BLOCK_M)
    rows = tl.load(order_ptr + places, places < sites, other=0).to(INDEX)
    mask = (places < sites)[:, None] & in_n[None, :]
    activate_and_store(acc, out_ptr, pre_ptr, rows[:, None] * width + offs_n[None, :], mask, ACTIVATION, PARAMETER)


@triton.jit
def _load_pairs(source, step):
    grad_ptr, x_ptr, readers_ptr, sources_ptr, count, width, depth, offs_m, offs_n, offs_k = source
    pairs = step * offs_k.shape[0] + offs_k
    wanted = pairs < count
    readers = tl.load(readers_ptr + pairs, wanted, other=0).to(offs_k.dtype)
    sources = tl.load(sources_ptr + pairs, wanted, other=0).to(offs_k.dtype)
    grad_ptrs = grad_ptr + offs_m[:, None] + (readers * width)[None, :]
    x_ptrs = x_ptr + (sources * depth)[:, None] + offs_n[None, :]
    grads = tl.load(grad_ptrs, (offs_m < width)[:, None] & wanted[None, :], other=0)
    return grads, tl.load(x_ptrs, wanted[:, None] & (offs_n < depth)[None, :], other=0)


@triton.jit(do_not_specialize=["taps", "splits"])
def sparse_weight_grad_kernel(
    x_ptr, grad_ptr, out_ptr, readers_ptr, sources_ptr, starts_ptr, taps, depth, width, splits,
    MULTIPLES_OF_8: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program sums a share of one tap's `Pairs`. The output is a contiguous (splits, width, taps, depth)."""
    if MULTIPLES_OF_8 is not None:
        depth, width = assume_multiples_of_8((depth, width), MULTIPLES_OF_8, 0)
    tiles_m, tiles_n = cdiv(width, BLOCK_M), cdiv(depth, BLOCK_N)
    # Neighbouring programs read about the same sites.
    program = tl.program_id(0).to(INDEX)
    tile_n, program = program % tiles_n, program // tiles_n
    tile_m, program = program % tiles_m, program // tiles_m
    tap, split = program % taps, program // taps
    offs_m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    start = tl.load(starts_ptr + tap)
    count = (tl.load(starts_ptr + tap + 1) - start).to(INDEX)
    source = (
        grad_ptr, x_ptr, readers_ptr + start, sources_ptr + start, count, width, depth,
        offs_m, offs_n, tl.arange(0, BLOCK_K).to(INDEX),
    )  # fmt: skip
    first, stop = share_of_steps(cdiv(count, BLOCK_K), split, splits)
    acc = accumulate(zeros_for(x_ptr.dtype.element_ty, BLOCK_M, BLOCK_N), first, stop, _load_pairs, source, PRECISION)
    rows = ((split * width + offs_m) * taps + tap) * depth
    tl.store(out_ptr + rows[:, None] + offs_n[None, :], acc, (offs_m < width)[:, None] & (offs_n < depth)[None, :])
