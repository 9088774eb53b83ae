"""The two sweeps of dense attention: along a band, and through lists of the steps that a mask does not hide."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared.attention.formulas import Bias, owners_of, pair_pointers
from tilewright.kernels.shared.attention.plans import Route
from tilewright.kernels.shared.attention.tiles import AttentionTile
from tilewright.kernels.shared.math import cdiv as ceil_div
from tilewright.kernels.tiling.sizes import cdiv, index_type
from tilewright.runtime.plan import Plan

HIDDEN, FULL, MIXED = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_LISTED_AT_ONCE = 128


class Band(NamedTuple):
    """Owner `i` sees the rows from `i - behind` to `i + ahead`. None sets no limit.

    `lists` is (samples, heads, tiles, 2, 1 + steps): the count and the numbers of the full steps, and of the others.
    """

    behind: int | None
    ahead: int | None
    lists: Any = None
    batch_stride: int = 0
    head_stride: int = 0


@triton.jit
def _reach(band, owners, length):
    """The rows that some owner sees, and those that all see, each as a start and a stop."""
    last = owners.first + owners.rows.shape[0] - 1
    start, stop = tl.zeros_like(last), tl.zeros_like(last) + length
    common_start, common_stop = start, stop
    if band.behind is not None:
        start, common_start = tl.maximum(owners.first - band.behind, 0), tl.maximum(last - band.behind, 0)
    if band.ahead is not None:
        stop, common_stop = tl.minimum(last + band.ahead + 1, stop), tl.minimum(owners.first + band.ahead + 1, stop)
    return start, stop, common_start, common_stop


@triton.jit
def _rows_from(band, first, owners, length, PARTIAL: tl.constexpr, STEP: tl.constexpr):
    rows = first + tl.arange(0, STEP)
    present, allowed = tl.full((STEP,), 1, tl.int1), tl.full((owners.rows.shape[0], STEP), 1, tl.int1)
    if PARTIAL:
        present = rows < length
        allowed &= present[None, :]
        if band.behind is not None:
            allowed &= rows[None, :] >= (owners.rows - band.behind)[:, None]
        if band.ahead is not None:
            allowed &= rows[None, :] <= (owners.rows + band.ahead)[:, None]
    return first, rows, present, allowed


@triton.jit
def _span_band(band, owners, length, PARTIAL: tl.constexpr, STEPS: tl.constexpr):
    """Partial steps cover the band's two edges, and what is left between the full steps and the second edge."""
    EDGE: tl.constexpr = STEPS[1]
    start, stop, common_start, common_stop = _reach(band, owners, length)
    start = start // EDGE * EDGE
    leading = ceil_div(common_start - start, EDGE)
    full = tl.maximum(common_stop - start - leading * EDGE, 0) // STEPS[0]
    if PARTIAL:
        steps = ceil_div(tl.maximum(stop - start - full * STEPS[0], 0), EDGE)
    else:
        steps = full
    return steps, (start, leading, full * STEPS[0])


@triton.jit
def _visit_band(band, route, step, owners, length, PARTIAL: tl.constexpr, STEPS: tl.constexpr):
    start, leading, skipped = route
    if PARTIAL:
        first = start + step * STEPS[1] + tl.where(step < leading, 0, skipped)
    else:
        first = start + leading * STEPS[1] + step * STEPS[0]
    return _rows_from(band, first, owners, length, PARTIAL, STEPS[PARTIAL])


@triton.jit
def _span_list(band, owners, length, PARTIAL: tl.constexpr, STEPS: tl.constexpr):
    list_ptr = band.lists + owners.batch * band.batch_stride + owners.head * band.head_stride
    list_ptr += (owners.first // owners.rows.shape[0] * 2 + PARTIAL) * (1 + ceil_div(length, STEPS[1]))
    return tl.load(list_ptr), list_ptr + 1


@triton.jit
def _visit_list(band, list_ptr, step, owners, length, PARTIAL: tl.constexpr, STEPS: tl.constexpr):
    first = tl.load(list_ptr + step).to(owners.first.dtype) * STEPS[1]
    return _rows_from(band, first, owners, length, PARTIAL, STEPS[1])


@triton.jit
def _survey(pointers, mask):
    """Whether any of these pairs takes part, and whether the mask changes any."""
    terms = tl.load(pointers, mask, other=0)
    if terms.dtype.is_floating():
        takes_part, changes = terms != float("-inf"), terms != 0
    else:
        takes_part, changes = terms != 0, terms == 0
    found = tl.where(mask, tl.where(takes_part, 1, 0) | tl.where(changes, 2, 0), 0)
    return tl.reduce(tl.reduce(found, 0, _either), 0, _either)


@triton.jit
def _either(one, other):
    return one | other


@triton.jit(do_not_specialize=["band", "heads", "owner_count", "length"])
def classify_steps_kernel(
    bias, band, kinds_ptr, heads, owner_count, length, INDEX: tl.constexpr, BLOCK_M: tl.constexpr, STEP: tl.constexpr
):
    """`kinds_ptr` is a contiguous (samples, heads, tiles, steps)."""
    program, tiles, steps = tl.program_id(0).to(INDEX), ceil_div(owner_count, BLOCK_M), ceil_div(length, STEP)
    matrix, first = program // steps // tiles, program % steps * STEP
    owners = owners_of(matrix // heads, matrix % heads, program // steps % tiles, owner_count, BLOCK_M)
    start, stop, common_start, common_stop = _reach(band, owners, length)
    rows, kind = first + tl.arange(0, STEP), tl.full((), HIDDEN, tl.int32)
    if (first < stop) & (first + STEP > start):
        # One row settles it for most steps of a learned bias.
        leader = owners_of(owners.batch, owners.head, owners.first, owner_count, 1)
        found = _survey(pair_pointers(bias, leader, rows), (rows < length)[None, :])
        if (found != 3) & (bias.owner_stride != 0):
            found = _survey(pair_pointers(bias, owners, rows), owners.present[:, None] & (rows < length)[None, :])
        is_full = (found == 1) & (first >= common_start) & (first + STEP <= common_stop)
        kind = tl.where(is_full, FULL, tl.where((found & 1) == 1, MIXED, HIDDEN))
    tl.store(kinds_ptr + program, kind)


@triton.jit(do_not_specialize=["steps"])
def list_steps_kernel(kinds_ptr, lists_ptr, steps, INDEX: tl.constexpr, BLOCK: tl.constexpr):
    program = tl.program_id(0).to(INDEX)
    list_ptr, count = lists_ptr + program * (1 + steps), 0
    for start in range(0, steps, BLOCK):
        numbers = start + tl.arange(0, BLOCK)
        kinds = tl.load(kinds_ptr + program // 2 * steps + numbers, numbers < steps, other=HIDDEN)
        chosen = (kinds == program % 2 + FULL).to(tl.int32)
        tl.store(list_ptr + count + tl.cumsum(chosen, 0), numbers, chosen != 0)
        count += tl.sum(chosen, 0)
    tl.store(list_ptr, count)


def band_route(tile: AttentionTile, band: Band) -> Route:
    return Route(tile, band, _span_band, _visit_band)


def listed_route(plan: Plan, tile: AttentionTile, band: Band, bias: Bias, owners: int, length: int) -> Route:
    """Reads the mask once for all the heads and samples that share it. Nothing comes back to the host."""
    (samples, heads), tile = bias.ptr.shape[:2], tile._replace(n=tile.edge)
    samples, heads = samples if bias.batch_stride else 1, heads if bias.head_stride else 1
    kinds = plan.empty((samples, heads, cdiv(owners, tile.m), steps := cdiv(length, tile.n)), torch.int32)
    lists = plan.empty((*kinds.shape[:3], 2, 1 + steps), torch.int32)
    plan.launch(
        classify_steps_kernel, (kinds.numel(),),
        bias=bias, band=band, kinds_ptr=kinds, heads=heads, owner_count=owners, length=length,
        INDEX=index_type(bias.ptr, kinds), BLOCK_M=tile.m, STEP=tile.n,
    )  # fmt: skip
    plan.launch(
        list_steps_kernel, (lists.numel() // (1 + steps),),
        kinds_ptr=kinds, lists_ptr=lists, steps=steps, INDEX=index_type(lists), BLOCK=_LISTED_AT_ONCE, num_warps=1,
    )  # fmt: skip
    strides = lists.stride(0) if samples > 1 else 0, lists.stride(1) if heads > 1 else 0
    return Route(tile, Band(band.behind, band.ahead, lists, *strides), _span_list, _visit_list, always_biased=False)
