"""Group norm of (samples, channels, ...), in the memory format that is asked for.

If groups are contiguous, and many or small, a program takes a whole one and passes over it while it stays in cache.
Otherwise the input takes batch norm's passes, and their partial results are merged for each group.
"""

from collections.abc import Iterator
from math import prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.dense.norm import passes
from tilewright.kernels.dense.norm.channels import Terms
from tilewright.kernels.dense.norm.formulas import (
    average,
    input_gradient,
    load_statistics,
    standardized,
    statistics_of,
    store_statistics,
)
from tilewright.kernels.dense.norm.partials import (
    clear,
    empty_affine,
    empty_sums,
    launch_merge,
    merge_sums,
    merged_moments,
    program_groups,
)
from tilewright.kernels.shared.layout import memory_format
from tilewright.kernels.shared.math import widen
from tilewright.kernels.shared.repack import in_format
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv, index_type, power_of_two
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

# A group this small is not worth more launches, even if processors stay idle.
_SMALL_GROUP = 16384


@triton.jit
def _place(first, offs_m, offs_p, members, pixels):
    mask = (offs_m < members)[:, None] & (offs_p < pixels)[None, :]
    return (first + offs_m)[:, None] * pixels + offs_p[None, :], mask


@triton.jit
def _weighted(x, weight_ptr, offs_c, channels):
    if weight_ptr is not None:
        x *= tl.load(weight_ptr + offs_c, offs_c < channels, 0).to(x.dtype)[:, None]
    return x


@triton.jit
def _own_statistics(ptr, groups, INDEX: tl.constexpr):
    """Where those of this program's sample start, and its group as a tile of one element."""
    program = tl.program_id(0).to(INDEX)
    return ptr + program // groups * 3 * groups, program % groups + tl.arange(0, 1)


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
    return statistics_of(pivot, total.to(dtype), squares.to(dtype), size, eps)


@triton.jit(do_not_specialize=["groups"])
def whole_group_forward_kernel(
    x_ptr, weight_ptr, bias_ptr, statistics_ptr, y_ptr, channels, pixels, members, groups, eps: tl.float64,
    INDEX: tl.constexpr, BLOCK_MEMBERS: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = statistics_ptr.dtype.element_ty
    first = tl.program_id(0).to(INDEX) * members
    size = tl.cast(members, INDEX) * pixels
    statistics = _group_statistics(x_ptr + first * pixels, size, eps, dtype, BLOCK_MEMBERS * BLOCK_PIXELS)
    of_sample, group = _own_statistics(statistics_ptr, groups, INDEX)
    store_statistics(of_sample, groups, group, group < groups, statistics, True)
    channel = first % channels
    for member in range(0, tl.cast(members, INDEX), BLOCK_MEMBERS):
        offs_m = member + tl.arange(0, BLOCK_MEMBERS)
        for start in range(0, tl.cast(pixels, INDEX), BLOCK_PIXELS):
            offs, mask = _place(first, offs_m, start + tl.arange(0, BLOCK_PIXELS), members, pixels)
            unit = standardized(widen(tl.load(x_ptr + offs, mask, 0)), statistics, True)
            y = _weighted(unit, weight_ptr, channel + offs_m, channel + members)
            if bias_ptr is not None:
                y += tl.load(bias_ptr + channel + offs_m, offs_m < members, 0).to(dtype)[:, None]
            tl.store(y_ptr + offs, y, mask)


@triton.jit(do_not_specialize=["groups"])
def whole_group_backward_kernel(
    grad_ptr, x_ptr, weight_ptr, statistics_ptr, dx_ptr, partials, channels, pixels, members, groups,
    INDEX: tl.constexpr, BLOCK_MEMBERS: tl.constexpr, BLOCK_PIXELS: tl.constexpr,
):  # fmt: skip
    """Writes each sample's part of the parameters' gradients."""
    dtype: tl.constexpr = statistics_ptr.dtype.element_ty
    first = tl.program_id(0).to(INDEX) * members
    channel = first % channels
    of_sample, group = _own_statistics(statistics_ptr, groups, INDEX)
    statistics = load_statistics(of_sample, groups, group, group < groups, True)
    total, products = tl.zeros([1], tl.float64), tl.zeros([1], tl.float64)
    for member in range(0, tl.cast(members, INDEX), BLOCK_MEMBERS):
        offs_m = member + tl.arange(0, BLOCK_MEMBERS)
        dweight, dbias = tl.zeros([BLOCK_MEMBERS], tl.float64), tl.zeros([BLOCK_MEMBERS], tl.float64)
        for start in range(0, tl.cast(pixels, INDEX), BLOCK_PIXELS):
            offs, mask = _place(first, offs_m, start + tl.arange(0, BLOCK_PIXELS), members, pixels)
            grad = widen(tl.load(grad_ptr + offs, mask, 0))
            dweight += tl.sum(grad * standardized(widen(tl.load(x_ptr + offs, mask, 0)), statistics, True), 1)
            dbias += tl.sum(grad, 1)
        tl.store(partials.products + first + offs_m, dweight, offs_m < members)
        tl.store(partials.grads + first + offs_m, dbias, offs_m < members)
        total += tl.sum(_weighted(dbias[:, None], weight_ptr, channel + offs_m, channel + members))
        products += tl.sum(_weighted(dweight[:, None], weight_ptr, channel + offs_m, channel + members))
    size = tl.cast(members, INDEX) * pixels
    mean, overlap = average(total.to(dtype), size), average(products.to(dtype), size)
    for member in range(0, tl.cast(members, INDEX), BLOCK_MEMBERS):
        offs_m = member + tl.arange(0, BLOCK_MEMBERS)
        for start in range(0, tl.cast(pixels, INDEX), BLOCK_PIXELS):
            offs, mask = _place(first, offs_m, start + tl.arange(0, BLOCK_PIXELS), members, pixels)
            grad = widen(tl.load(grad_ptr + offs, mask, 0))
            weighted = _weighted(grad, weight_ptr, channel + offs_m, channel + members)
            unit = standardized(widen(tl.load(x_ptr + offs, mask, 0)), statistics, True)
            tl.store(dx_ptr + offs, input_gradient(weighted, unit, mean, overlap, statistics.scale, True), mask)


@triton.jit(do_not_specialize=["parts"])
def group_statistics_kernel(
    partials_ptr, statistics_ptr, eps: tl.float64, parts, channels, members,
    INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = statistics_ptr.dtype.element_ty
    own = program_groups(channels, members, INDEX, BLOCK_COLUMNS)
    size, pivot, total, squares = merged_moments(partials_ptr, own, parts, channels, members, dtype, BLOCK_ROWS)
    statistics = statistics_of(pivot, total, squares, tl.maximum(size, 1), eps)
    of_sample = statistics_ptr + own.sample * 3 * own.per_sample
    store_statistics(of_sample, own.per_sample, own.offs, own.mask, statistics, True)


class GroupTile(NamedTuple):
    members: int
    pixels: int
    warps: int


def _snug(size: int, smallest: int, largest: int) -> int:
    """The longest side, down to `smallest`, with which at most an eighth is masked."""
    side = power_of_two(size, 1, largest)
    while side > smallest and 8 * size < 7 * side * cdiv(size, side):
        side //= 2
    return side


@TileChoice
def whole_group_tile(target: Target, members: int, pixels: int) -> GroupTile:
    elements = 256 if target.is_cpu else 2048
    along = _snug(pixels, 64 if target.is_cpu else 256, elements)
    across = _snug(members, 1, elements // along)
    # Eight 16-bit values are the widest load of a thread.
    warps = 1 if target.is_cpu else power_of_two(across * along // (8 * target.warp_size), 1, 8)
    return GroupTile(across, along, warps)


def _by_whole_groups(plan: Plan, x: Spec, groups: int) -> dict[str, Any] | None:
    """The arguments of a launch with a program for each group, if that is the way to take."""
    (samples, channels), pixels = x.shape[:2], prod(x.shape[2:])
    members = channels // groups
    if not x.is_contiguous() or (samples * groups < plan.target.processors and members * pixels > _SMALL_GROUP):
        return None
    tile = whole_group_tile(plan.target, members, pixels)
    return dict(
        x_ptr=x, channels=channels, pixels=pixels, members=members, groups=groups,
        INDEX=index_type(x), BLOCK_MEMBERS=tile.members, BLOCK_PIXELS=tile.pixels, num_warps=tile.warps,
    )  # fmt: skip


@planned
def group_norm_forward(
    plan: Plan, x: Spec, weight: Spec | None, bias: Spec | None,
    groups: int, eps: float, channels_last: bool, dtype: torch.dtype,
) -> Iterator[tuple[Spec, Spec]]:  # fmt: skip
    samples, channels = x.shape[:2]
    y = plan.empty(x.shape, dtype, memory_format(channels_last, x.dim()))
    statistics = plan.empty((samples, 3, groups), accumulator_dtype(dtype))
    yield y, statistics
    if not x.numel():
        return
    # The operator can be called without its wrapper, and a kernel must never write past a tensor.
    if channels % groups:
        raise RuntimeError(f"group_norm: cannot divide {channels} channels into {groups} groups")
    x, members = in_format(plan, x, channels_last), channels // groups
    weight, bias = (None if each is None else plan.contiguous(each) for each in (weight, bias))
    if whole := _by_whole_groups(plan, x, groups):
        plan.launch(
            whole_group_forward_kernel, (samples * groups,),
            weight_ptr=weight, bias_ptr=bias, statistics_ptr=statistics, y_ptr=y, eps=eps, **whole,
        )  # fmt: skip
        return
    partials = passes.partial_moments(plan, x, samples)
    launch_merge(
        plan, group_statistics_kernel, partials, samples, members,
        partials_ptr=partials, statistics_ptr=statistics, eps=eps,
    )  # fmt: skip
    passes.normalize(plan, y, x, passes.Transform(Terms(weight, bias, statistics=statistics, members=members)))


@planned
def group_norm_backward(
    plan: Plan, grad: Spec, x: Spec, weight: Spec | None, statistics: Spec,
    channels_last: bool, weight_dtype: torch.dtype | None, bias_dtype: torch.dtype | None,
) -> Iterator[tuple[Spec | None, ...]]:  # fmt: skip
    (samples, channels), groups = x.shape[:2], statistics.shape[-1]
    dx = plan.empty(x.shape, x.dtype, memory_format(channels_last, x.dim()))
    affine = empty_affine(plan, (channels,), weight_dtype, bias_dtype)
    yield dx, *affine
    if not x.numel():
        clear(plan, affine)
        return
    grad, x = in_format(plan, grad, channels_last), in_format(plan, x, channels_last)
    weight, statistics = None if weight is None else plan.contiguous(weight), plan.contiguous(statistics)
    if whole := _by_whole_groups(plan, x, groups):
        partials = empty_sums(plan, (samples, channels), statistics.dtype)
        plan.launch(
            whole_group_backward_kernel, (samples * groups,),
            grad_ptr=grad, weight_ptr=weight, statistics_ptr=statistics, dx_ptr=dx, partials=partials, **whole,
        )  # fmt: skip
    else:
        members, of_groups = channels // groups, empty_sums(plan, (samples, groups), statistics.dtype)
        transform = passes.Transform(Terms(weight, None, statistics=statistics, members=members))
        partials = passes.partial_gradient_sums(plan, grad, x, transform)
        merge_sums(plan, partials, of_groups, samples, members, weight)
        passes.input_gradient(plan, dx, grad, x, transform, of_groups, members * prod(x.shape[2:]))
    merge_sums(plan, partials, affine)
