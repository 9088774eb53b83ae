"""The norm of gradients, and their scaling. ORDER is "1", "2", "inf" or "other".

A part is the sum of |x| to the power of the order, or for "inf" the largest |x|. Parts are float64, so that they do not
overflow, and so that the order of a table's rows all but never reaches the rounded norm.
"""

from collections.abc import Sequence
from math import inf

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.batches import Slot, batches, find_slot
from tilewright.kernels.shared.segments import (
    segment_range,
    sort_into_segments,
    split_program,
    sum_segments,
)
from tilewright.kernels.shared.strided import count_tiles, load_tile, locate
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec, Varying

_ORDERS = {1.0: "1", 2.0: "2", inf: "inf"}
_PARTS_BLOCK = 1024


@triton.jit
def _power(x, exponent):
    return tl.where(x == 0, x, tl.exp(tl.full((), exponent, tl.float64) * tl.log(tl.where(x == 0, 1, x))))


@triton.jit
def _as_parts(x, order, ORDER: tl.constexpr):
    parts = tl.abs(x.to(tl.float64))
    if ORDER == "2":
        parts *= parts
    elif ORDER == "other":
        parts = _power(parts, order)
    return parts


@triton.jit
def _join(parts, others, ORDER: tl.constexpr):
    if ORDER == "inf":
        joined = math.maximum(parts, others)
    else:
        joined = parts + others
    return joined


@triton.jit
def _join_tile(parts, ORDER: tl.constexpr):
    joined = tl.sum(tl.sum(parts, 1), 0)
    if ORDER == "inf":
        # `tl.max` drops NaN, which the sum keeps.
        joined = tl.where(joined == joined, tl.max(tl.max(parts, 1), 0), joined)
    return joined


@triton.jit
def dense_norm_parts_kernel(
    parts_ptr, slots, sizes, layout, order: tl.float64, ORDER: tl.constexpr,
    INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    starts, size, _, share = find_slot(slots, sizes, INDEX, STEPS * BLOCK_ROWS * BLOCK_COLUMNS)
    parts = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float64)
    first = share * STEPS
    for step in range(tl.minimum(STEPS, count_tiles(size, layout, INDEX, BLOCK_ROWS, BLOCK_COLUMNS) - first)):
        ptrs, masks = locate(starts, size, layout, first + step, BLOCK_ROWS, BLOCK_COLUMNS)
        parts = _join(parts, _as_parts(load_tile(ptrs[0], masks[0], tl.float64), order, ORDER), ORDER)
    tl.store(parts_ptr + tl.program_id(0), _join_tile(parts, ORDER))


@triton.jit
def sparse_norm_parts_kernel(
    parts_ptr, segments, addends, width, order: tl.float64, ORDER: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    share, columns = split_program(width, BLOCK_COLUMNS)
    start, stop = segment_range(segments, share, STEPS * BLOCK_ROWS)
    parts = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float64)
    for first in range(start, stop, BLOCK_ROWS):
        _, _, total = sum_segments(segments, addends, width, first, stop, columns, BLOCK_ROWS)
        parts = _join(parts, _as_parts(total, order, ORDER), ORDER)
    tl.store(parts_ptr + tl.program_id(0), _join_tile(parts, ORDER))


@triton.jit
def finish_norm_kernel(
    joined_ptr, norm_ptr, factor_ptr, parts_ptr, count, order: tl.float64, max_norm: tl.float64,
    ORDER: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One program joins all parts into one, and from it finds the norm and the factor that clips."""
    parts = tl.zeros((1, BLOCK), tl.float64)
    for first in range(0, count, BLOCK):
        offs = first + tl.arange(0, BLOCK)[None, :]
        parts = _join(parts, tl.load(parts_ptr + offs, offs < count, 0), ORDER)
    norm = _join_tile(parts, ORDER)
    tl.store(joined_ptr, norm)
    if ORDER == "2":
        norm = math.sqrt(norm)
    elif ORDER == "other":
        norm = _power(norm, 1 / tl.full((), order, tl.float64))
    norm = norm.to(norm_ptr.dtype.element_ty)
    tl.store(norm_ptr, norm)
    factor = tl.full((), max_norm, tl.float64) / (norm.to(tl.float64) + tl.full((), 1e-6, tl.float64))
    tl.store(factor_ptr, tl.where(factor > 1, 1, factor))


@triton.jit
def scale_kernel(
    slots, sizes, layout, factor_ptr,
    INDEX: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    """A slot is a tensor to scale in place, or a destination and its source."""
    starts, size, _, share = find_slot(slots, sizes, INDEX, STEPS * BLOCK_ROWS * BLOCK_COLUMNS)
    dtype: tl.constexpr = tl.float64 if starts[0].dtype.element_ty == tl.float64 else tl.float32
    source: tl.constexpr = len(starts) - 1
    factor = tl.load(factor_ptr).to(dtype)
    if source == 0 and factor == 1:
        return
    first = share * STEPS
    for step in range(tl.minimum(STEPS, count_tiles(size, layout, INDEX, BLOCK_ROWS, BLOCK_COLUMNS) - first)):
        ptrs, masks = locate(starts, size, layout, first + step, BLOCK_ROWS, BLOCK_COLUMNS)
        tl.store(ptrs[0], load_tile(ptrs[source], masks[source], dtype) * factor, masks[0])


def _order_arguments(order: float) -> dict[str, float | str]:
    return {"order": order, "ORDER": _ORDERS.get(order, "other")}


@planned
def dense_norm_parts(plan: Plan, tensors: Sequence[Spec], order: float) -> tuple[Spec, ...]:
    """No tensor may be empty, or have a stride of zero."""
    found, ordered = [], _order_arguments(order)
    for batch in batches(plan.target, [(tensor,) for tensor in tensors]):
        found.append(parts := plan.empty((batch.programs,), torch.float64))
        plan.launch(dense_norm_parts_kernel, (batch.programs,), parts_ptr=parts, **batch.arguments, **ordered)
    return tuple(found)


@planned
def sparse_norm_parts(plan: Plan, ids: Varying, rows: Varying, table_rows: int, order: float) -> Spec:
    """The rows of a repeated id are summed first. `rows` is not empty."""
    programs, arguments = sort_into_segments(plan, ids, plan.reshape(rows, (ids.shape[0], -1)), table_rows)
    parts = plan.empty((programs,), torch.float64)
    plan.launch(sparse_norm_parts_kernel, (programs,), parts_ptr=parts, **arguments, **_order_arguments(order))
    return parts


@planned
def finish_norm(plan: Plan, parts: Spec, order: float, max_norm: Scalar, dtype: torch.dtype) -> tuple[Spec, Spec, Spec]:
    """One part that stands for all of them, the norm, and the factor by which gradients are clipped."""
    joined, norm, factor = plan.empty((1,), torch.float64), plan.empty((), dtype), plan.empty((), torch.float64)
    plan.launch(
        finish_norm_kernel, (1,), joined_ptr=joined, norm_ptr=norm, factor_ptr=factor,
        parts_ptr=parts, count=len(parts), max_norm=max_norm, BLOCK=_PARTS_BLOCK, **_order_arguments(order),
    )  # fmt: skip
    return joined, norm, factor


@planned
def scale(plan: Plan, slots: Sequence[Slot], factor: Spec) -> None:
    for batch in batches(plan.target, slots):
        plan.launch(scale_kernel, (batch.programs,), factor_ptr=factor, **batch.arguments)
