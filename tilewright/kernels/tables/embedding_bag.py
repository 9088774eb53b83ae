"""Bags of a table's rows. gather_reduce.py reduces them, and their gradients start from the bag of each id.

`padding` is the id to skip, or -1.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared.gather import row_dots_into
from tilewright.kernels.shared.gather_reduce import BagTile, Entries, Reduction, reduce_bags
from tilewright.kernels.shared.math import divide
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import cdiv, power_of_two
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

LOCATE_BLOCK = 128
LONG_BAG = 64


@triton.jit
def _search(offsets_ptr, positions, first, choices):
    """For each position, the last of `choices` offsets from `first` on that is not beyond it."""
    bags = tl.zeros_like(positions) + first
    choices = tl.cast(choices, tl.int64)
    while choices > 1:
        half = choices // 2
        bags = tl.where(tl.load(offsets_ptr + bags + half) <= positions, bags + half, bags)
        choices -= half
    return bags


@triton.jit
def bags_of_block(offsets_ptr, offset_count, start, BLOCK: tl.constexpr):
    """Two searches for the block's ends leave a short one for each position."""
    ends = _search(offsets_ptr, start + tl.arange(0, 2) * (BLOCK - 1), 0, offset_count)
    first = tl.min(ends)
    return _search(offsets_ptr, start + tl.arange(0, BLOCK), first, tl.max(ends) - first + 1)


@triton.jit(do_not_specialize=["count", "offset_count", "bag_count"])
def locate_kernel(offsets_ptr, sizes_ptr, bags_ptr, shares_ptr, count, offset_count, bag_count, BLOCK: tl.constexpr):
    """Each position's bag, or -1 beyond the last one, and its share of that bag's mean."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    positions, bags = start + tl.arange(0, BLOCK), bags_of_block(offsets_ptr, offset_count, start, BLOCK)
    tl.store(bags_ptr + positions, tl.where(bags < bag_count, bags, -1), positions < count)
    if shares_ptr is not None:
        FLOAT: tl.constexpr = shares_ptr.dtype.element_ty
        sizes = tl.maximum(tl.load(sizes_ptr + bags, bags < bag_count, 1), 1).to(FLOAT)
        tl.store(shares_ptr + positions, divide(tl.full([BLOCK], 1, FLOAT), sizes), positions < count)


@TileChoice
def bag_tile(target: Target, width: int, has_long_bags: bool) -> BagTile:
    columns = power_of_two(width, 8, 256)
    if target.is_cpu:
        # One row at a time wastes nothing on bags of uneven length, and prefetching keeps several in flight.
        return BagTile(ids=1, columns=max(columns, target.lanes), share=256)
    # A warp to a share, which holds few bags. Eight elements a thread make one 128-bit load of a 16-bit table.
    return BagTile(max(2, 8 * target.warp_size // columns), columns, share=256 if has_long_bags else 32)


class Bags(NamedTuple):
    """The rows of 2D `ids`, or the runs of 1D ones that start at `offsets`. If `closed`, the last offset is an end."""

    ids: Any
    offsets: Any
    closed: bool

    @property
    def number(self) -> Any:
        return self.ids.shape[0] if self.offsets is None else self.offsets.shape[0] - self.closed


def _multiples(plan: Plan, count: int, step: int) -> Spec:
    plan.glue(lambda out: torch.arange(count, out=out).mul_(step), out := plan.empty((count,), torch.int64))
    return out


def _offsets(plan: Plan, bags: Bags) -> Spec:
    return _multiples(plan, *bags.ids.shape) if bags.offsets is None else plan.contiguous(bags.offsets)


@planned
def embedding_bag(
    plan: Plan, table: Spec, sample_weights: Spec | None, bags: Bags, mode: str, padding: int
) -> Iterator[tuple[Spec, Spec, Spec]]:
    """The result, the position that gave each maximum, and each bag's count of ids other than padding."""
    number, width = bags.number, table.shape[1]
    out = plan.empty((number, width), table.dtype)
    argmax = plan.empty((number if mode == "max" else 0, width), torch.int32)
    yield out, argmax, (sizes := plan.empty((number,), torch.int64))
    entries = Entries(plan.contiguous(bags.ids), None if sample_weights is None else plan.contiguous(sample_weights))
    results = Reduction(out, sizes, argmax if mode == "max" else None)
    tile = bag_tile(plan.target, width, bags.ids.numel() >= LONG_BAG * number)
    tables, offsets = table.unsqueeze(0), _offsets(plan, bags)
    reduce_bags(plan, tables, offsets, entries, results, tile, mode=mode, padding=padding, checks_offsets=True)


def locate(plan: Plan, bags: Bags, sizes: Spec | None, dtype: torch.dtype) -> tuple[Spec, Spec | None]:
    """The bag of each id, or -1 if it is in none. With the bags' `sizes`, also its share of the mean, in `dtype`."""
    count = bags.ids.numel()
    owners, shares = plan.empty((count,), torch.int64), None if sizes is None else plan.empty((count,), dtype)
    if bags.offsets is None and sizes is None:
        plan.copy(owners.view(bags.ids.shape), _multiples(plan, bags.number, 1).unsqueeze(1))
    elif not bags.number:
        plan.fill(owners, -1)
    else:
        offsets = _offsets(plan, bags)
        plan.launch(
            locate_kernel,
            (cdiv(count, LOCATE_BLOCK),),
            offsets_ptr=offsets,
            sizes_ptr=sizes,
            bags_ptr=owners,
            shares_ptr=shares,
            count=count,
            offset_count=len(offsets),
            bag_count=bags.number,
            BLOCK=LOCATE_BLOCK,
        )
    return owners, shares


@planned
def sample_weight_gradient(
    plan: Plan, grad: Spec, table: Spec, ids: Spec, offsets: Spec | None, closed: bool, padding: int
) -> Iterator[Spec]:
    yield (out := plan.empty(ids.shape, table.dtype))
    owners, _ = locate(plan, Bags(ids, offsets, closed), None, table.dtype)
    row_dots_into(plan, table, ids, grad, owners, out, padding)
