"""Sparse convolution as an implicit GEMM whose rows are gathered. It turns `depth` channels into `width`.

Features are contiguous (sites, channels), and a weight is (width, taps, depth).
"""

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.dot import (
    SMALLEST,
    DotTile,
    accumulate,
    dot_precision,
    share_of_steps,
    wide_type_tile,
    zeros_for,
)
from tilewright.kernels.shared.epilogue import Epilogue, activate_and_store, finish_splits
from tilewright.kernels.sparse.voxels.neighbours import Pairs, Table
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import (
    accumulator_dtype,
    cdiv,
    has_costly_loads,
    index_type,
    multiples_of_8,
    power_of_two,
)
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

# A split should have about this many pairs of its tap, to pay for writing its partial sums.
_PAIRS_OF_A_SPLIT = 512
_MOST_PARTIAL_SUMS = 2**24


@triton.jit
def _load_tap(source, step):
    x_ptr, w_ptrs, stride_wt, stride_wk, sources_ptrs, taps_ptr, depth, in_n, offs_k = source
    chunks = math.cdiv(depth, offs_k.shape[0])
    slot = step // chunks
    channels = (step - slot * chunks) * offs_k.shape[0] + offs_k
    rows = tl.load(sources_ptrs + slot * sources_ptrs.shape[0])
    x_ptrs = x_ptr + (tl.maximum(rows, 0).to(offs_k.dtype) * depth)[:, None] + channels[None, :]
    features = tl.load(x_ptrs, (rows >= 0)[:, None] & (channels < depth)[None, :], other=0)
    w_ptrs += tl.load(taps_ptr + slot).to(offs_k.dtype) * stride_wt + channels[:, None] * stride_wk
    return features, tl.load(w_ptrs, (channels < depth)[:, None] & in_n[None, :], other=0)


@triton.jit(do_not_specialize=["sites", "taps"])
def sparse_conv_kernel(
    x_ptr, w_ptr, bias_ptr, out_ptr, pre_ptr, sources_ptr, taps_ptr, used_ptr, order_ptr, w_strides,
    sites, taps, depth, width,
    ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, PRECISION: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """A program computes one tile of a `Table`."""
    if MULTIPLES_OF_8 is not None:
        depth, width = math.assume_multiples_of_8((depth, width), MULTIPLES_OF_8, 0)
        w_strides = math.assume_multiples_of_8(w_strides, MULTIPLES_OF_8, 2)
    stride_wn, stride_wt, stride_wk = w_strides
    tiles_n = math.cdiv(width, BLOCK_N)
    program = tl.program_id(0).to(INDEX)
    tile = program // tiles_n
    offs_n = program % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    in_n = offs_n < width
    source = (
        x_ptr, w_ptr + offs_n[None, :] * stride_wn, stride_wt, stride_wk,
        sources_ptr + tile * taps * BLOCK_M + tl.arange(0, BLOCK_M), taps_ptr + tile * taps,
        depth, in_n, tl.arange(0, BLOCK_K).to(INDEX),
    )  # fmt: skip
    steps = tl.load(used_ptr + tile) * math.cdiv(depth, BLOCK_K)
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
        depth, width = math.assume_multiples_of_8((depth, width), MULTIPLES_OF_8, 0)
    tiles_m, tiles_n = math.cdiv(width, BLOCK_M), math.cdiv(depth, BLOCK_N)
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
    first, stop = share_of_steps(math.cdiv(count, BLOCK_K), split, splits)
    acc = accumulate(zeros_for(x_ptr.dtype.element_ty, BLOCK_M, BLOCK_N), first, stop, _load_pairs, source, PRECISION)
    rows = ((split * width + offs_m) * taps + tap) * depth
    tl.store(out_ptr + rows[:, None] + offs_n[None, :], acc, (offs_m < width)[:, None] & (offs_n < depth)[None, :])


def _cpu_side(channels: int, largest: int) -> int:
    """Masked columns cost little, so few sizes are needed."""
    return SMALLEST if channels <= SMALLEST else 64 if channels <= 64 else largest


def _largest_gpu_tile(target: Target, dtype: torch.dtype, costly_loads: bool) -> DotTile:
    """Row numbers are loaded ahead of their rows, which takes stages of its own."""
    if dtype.itemsize > 2:
        return wide_type_tile(dtype)._replace(stages=2 if target.is_amd else 3)
    tile = DotTile(64, 64, 32) if costly_loads else DotTile(64, 128, 64)
    return tile._replace(stages=2 if target.is_amd else 5)


@TileChoice
def sparse_conv(target: Target, height: int, width: int, depth: int, dtype: torch.dtype, costly_loads: bool) -> DotTile:
    """`height` is that of the table's tiles."""
    if target.is_cpu:
        return DotTile(height, _cpu_side(width, 128), _cpu_side(depth, 128))
    tile = _largest_gpu_tile(target, dtype, costly_loads)
    return tile._replace(m=height, n=power_of_two(width, SMALLEST, tile.n), k=power_of_two(depth, SMALLEST, tile.k))


@TileChoice
def sparse_weight_grad(
    target: Target, pairs: int, taps: int, width: int, depth: int, dtype: torch.dtype, costly_loads: bool
) -> DotTile:
    if target.is_cpu:
        tile = DotTile(_cpu_side(width, 128), _cpu_side(depth, 128), 128)
    else:
        tile = _largest_gpu_tile(target, dtype, costly_loads)
        tile = tile._replace(m=power_of_two(width, SMALLEST, tile.m), n=power_of_two(depth, SMALLEST, tile.n))
    # Taps differ widely in their numbers of pairs, so each processor should get many programs.
    wanted = cdiv((16 if target.is_cpu else 8) * target.processors, taps * tile.tiles_in(width, depth))
    affordable = min(pairs // (taps * _PAIRS_OF_A_SPLIT), _MOST_PARTIAL_SUMS // (taps * width * depth))
    return tile._replace(splits=max(1, min(wanted, affordable)))


def convolve(plan: Plan, x: Spec, weight: Spec, table: Table[Spec], epilogue: Epilogue) -> None:
    """The input gradient is this too, with the reverse table and the weight's first and last axes swapped."""
    (width, taps, depth), (tiles, _, height), target = weight.shape, table.sources.shape, plan.target
    if weight.stride(0) != 1 and weight.stride(2) != 1:
        weight = plan.contiguous(weight)
    x, bias = plan.contiguous(x), None if epilogue.bias is None else plan.contiguous(epilogue.bias)
    index = index_type(x, weight, epilogue.out, table.sources)
    tile = sparse_conv(target, height, width, depth, x.dtype, has_costly_loads(index, depth, width))
    plan.launch(
        sparse_conv_kernel, (tiles * cdiv(width, tile.n),),
        x_ptr=x, w_ptr=weight, bias_ptr=bias, **epilogue.activation_arguments(),
        sources_ptr=table.sources, taps_ptr=table.taps, used_ptr=table.used, order_ptr=table.order,
        w_strides=weight.strides, sites=len(table.order), taps=taps, depth=depth, width=width,
        MULTIPLES_OF_8=multiples_of_8(target, depth, width, *weight.strides),
        PRECISION=dot_precision(target, x.dtype, "conv"), INDEX=index, **tile.options(target, x.dtype),
    )  # fmt: skip


def weight_grad(plan: Plan, grad: Spec, x: Spec, pairs: Pairs[Spec], out: Spec) -> None:
    """Write a contiguous `out`."""
    if not out.numel():
        return
    x, grad, target, (width, taps, depth) = plan.contiguous(x), plan.contiguous(grad), plan.target, out.shape
    costly_loads = has_costly_loads(index_type(x, grad), depth, width)
    tile = sparse_weight_grad(target, power_of_two(len(pairs.readers)), taps, width, depth, x.dtype, costly_loads)
    partials = out
    if tile.splits > 1:
        partials = plan.empty((1, tile.splits, width, taps * depth), accumulator_dtype(x.dtype))
    plan.launch(
        sparse_weight_grad_kernel, (tile.splits * taps * tile.tiles_in(width, depth),),
        x_ptr=x, grad_ptr=grad, out_ptr=partials, readers_ptr=pairs.readers, sources_ptr=pairs.sources,
        starts_ptr=pairs.starts, taps=taps, depth=depth, width=width, splits=tile.splits,
        MULTIPLES_OF_8=multiples_of_8(target, depth, width), PRECISION=dot_precision(target, x.dtype, "conv"),
        INDEX=index_type(x, grad, partials), **tile.options(target, x.dtype),
    )  # fmt: skip
    if tile.splits > 1:
        finish_splits(plan, partials, Epilogue(out))
