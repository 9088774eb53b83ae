"""Merge what programs have summed over parts of a tensor, in float64 and in a fixed order.

Partial results have a row for each part and a column for each channel, and each sample has `parts` rows. A group is
`members` adjacent channels of one sample. To batch norm the whole batch is one sample, and each channel is a group.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.compiler.frontend import Kernel
from tilewright.kernels.dense.norm.formulas import store_rounded
from tilewright.kernels.shared import math
from tilewright.kernels.shared.rows import RowTile
from tilewright.kernels.tiling.sizes import cdiv, index_type, power_of_two
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Sizes, Spec
from tilewright.runtime.targets import Target


class Moments(NamedTuple):
    """Of `size` values: the sums of x - pivot and of its square. They are stored as (parts, 4, channels)."""

    size: Any
    pivot: Any
    total: Any
    squares: Any


class Groups(NamedTuple):
    """A program's block of the `per_sample` groups of one sample."""

    sample: Any
    per_sample: Any
    offs: Any
    mask: Any


@triton.jit
def program_groups(channels, members, INDEX: tl.constexpr, BLOCK_COLUMNS: tl.constexpr):
    program, per_sample = tl.program_id(0).to(INDEX), tl.cast(channels // members, INDEX)
    blocks = math.cdiv(per_sample, BLOCK_COLUMNS)
    offs = program % blocks * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    return Groups(program // blocks, per_sample, offs, offs < per_sample)


@triton.jit
def _locate(groups, start, parts, members, BLOCK_ROWS: tl.constexpr):
    """The parts, the channels and the mask of a tile that has a column for each group."""
    offs = (start + tl.arange(0, BLOCK_ROWS)).to(groups.offs.dtype)[:, None]
    part, channel = offs // members, groups.offs[None, :] * members + offs % members
    return groups.sample * parts + part, channel, (part < parts) & groups.mask[None, :]


@triton.jit
def store_moments(ptr, part, channels, offs, moments):
    for field in tl.static_range(4):
        tl.store(ptr + (part.to(tl.int64) * 4 + field) * channels + offs, moments[field], offs < channels)


@triton.jit
def _load_moments(ptr, part, channels, offs, mask):
    fields = ()
    for field in tl.static_range(4):
        fields += (tl.load(ptr + (part * 4 + field) * channels + offs, mask, 0),)
    size, pivot, total, squares = fields
    return Moments(size, pivot, total, squares)


@triton.jit
def merged_moments(ptr, groups, parts, channels, members, PIVOT: tl.constexpr, BLOCK_ROWS: tl.constexpr):
    """Move every part's sums to one pivot, the average of theirs, which is exact in the type `PIVOT`."""
    zeros, end = tl.zeros(groups.offs.shape, tl.float64), tl.cast(parts, groups.offs.dtype) * members
    size, pivots, total, squares = zeros, zeros, zeros, zeros
    for start in range(0, end, BLOCK_ROWS):
        part, channel, mask = _locate(groups, start, parts, members, BLOCK_ROWS)
        own = _load_moments(ptr, part, channels, channel, mask)
        size, pivots = size + tl.sum(own.size, 0), pivots + tl.sum(own.size * own.pivot, 0)
    pivot = (pivots / tl.maximum(size, 1)).to(PIVOT).to(tl.float64)
    for start in range(0, end, BLOCK_ROWS):
        part, channel, mask = _locate(groups, start, parts, members, BLOCK_ROWS)
        own = _load_moments(ptr, part, channels, channel, mask)
        gap = own.pivot - pivot[None, :]
        total += tl.sum(own.total + own.size * gap, 0)
        squares += tl.sum(own.squares + gap * (2 * own.total + own.size * gap), 0)
    return Moments(size, pivot, total, squares)


@triton.jit
def _merge_sum(ptr, out_ptr, weight_ptr, groups, parts, channels, members, BLOCK_ROWS: tl.constexpr):
    if out_ptr is not None:
        total = tl.zeros(groups.offs.shape, tl.float64)
        for start in range(0, tl.cast(parts, groups.offs.dtype) * members, BLOCK_ROWS):
            part, channel, mask = _locate(groups, start, parts, members, BLOCK_ROWS)
            terms = tl.load(ptr + part * channels + channel, mask, 0)
            if weight_ptr is not None:
                terms *= math.widen(tl.load(weight_ptr + channel, mask, 0))
            total += tl.sum(terms, 0)
        store_rounded(out_ptr + groups.sample * groups.per_sample + groups.offs, total, groups.mask)


@triton.jit(do_not_specialize=["parts"])
def merge_sums_kernel(
    partials, sums, weight_ptr, parts, channels, members,
    INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    groups = program_groups(channels, members, INDEX, BLOCK_COLUMNS)
    _merge_sum(partials.products, sums.products, weight_ptr, groups, parts, channels, members, BLOCK_ROWS)
    _merge_sum(partials.grads, sums.grads, weight_ptr, groups, parts, channels, members, BLOCK_ROWS)


def merge_tile(target: Target, groups: int, members: int, dtype: torch.dtype) -> RowTile:
    """A row of the tile is one member of one part, and a column is a group."""
    if members > 1:
        columns = power_of_two(groups, 1, 32)
        return RowTile(max(32 // columns, 4), columns, 1) if target.is_cpu else RowTile(512, 1, 4)
    if dtype == torch.float64:
        return RowTile(4, 64, 1) if target.is_cpu else RowTile(128, 4, 4)
    return RowTile(8, 256, 1) if target.is_cpu else RowTile(64, 32, 4)


def launch_merge(plan: Plan, kernel: Kernel, like: Spec, samples: int, members: int, /, **arguments: Any) -> None:
    """`like` is one of the partial results."""
    channels = like.shape[-1]
    tile = merge_tile(plan.target, channels // members, members, like.dtype)
    plan.launch(
        kernel, (samples * cdiv(channels // members, tile.columns),), **arguments,
        parts=len(like) // samples, channels=channels, members=members, INDEX=index_type(like), **tile.options(),
    )  # fmt: skip


class GradientSums(NamedTuple):
    """Of the result's gradient times the standardized input, and of that gradient alone.

    Over a whole channel, they are the gradients of the weight and of the bias. One that is not wanted is None.
    """

    products: Spec | None
    grads: Spec | None


def empty_sums(plan: Plan, shape: Sizes, dtype: torch.dtype) -> GradientSums:
    return GradientSums(plan.empty(shape, dtype), plan.empty(shape, dtype))


def empty_affine(plan: Plan, shape: Sizes, *dtypes: torch.dtype | None) -> GradientSums:
    """For the gradients of the weight and the bias. One is wanted if it has a dtype."""
    return GradientSums(*(None if dtype is None else plan.empty(shape, dtype) for dtype in dtypes))


def clear(plan: Plan, sums: GradientSums) -> None:
    for each in sums:
        if each is not None:
            plan.fill(each, 0)


def merge_sums(
    plan: Plan, partials: GradientSums, sums: GradientSums,
    samples: int = 1, members: int = 1, weight: Spec | None = None,
) -> None:  # fmt: skip
    """Into a value for each group of each sample. Each channel's terms are multiplied by its `weight`."""
    like = partials.grads if sums.products is None else partials.products
    if like is not None and any(each is not None for each in sums):
        launch_merge(plan, merge_sums_kernel, like, samples, members, partials=partials, sums=sums, weight_ptr=weight)
