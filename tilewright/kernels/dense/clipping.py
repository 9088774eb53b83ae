"""The norm of gradients, and their scaling. ORDER is "1", "2", "inf" or "other".

A part is the sum of |x| to the power of the order, or for "inf" the largest |x|. Parts are float64, so that they do not
overflow, and so that the order of a table's rows all but never reaches the rounded norm.
"""

from collections.abc import Sequence
from math import inf
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.kernels.shared import math
from tilewright.kernels.shared.batches import Slot, batches, find_slot
from tilewright.kernels.shared.catalog import read
from tilewright.kernels.shared.strided import count_tiles, load_tile, locate
from tilewright.kernels.shared.touched import Touched, find_work, sum_rows
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec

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


class Norm(NamedTuple):
    parts: Any
    order: Any


@triton.jit
def sparse_norm_parts_kernel(job, G: tl.constexpr, TILE: tl.constexpr, NORM: tl.constexpr, ORDER: tl.constexpr):
    ROWS: tl.constexpr = TILE.rows
    COLUMNS: tl.constexpr = TILE.columns
    work = find_work(job, G, TILE)
    parts, order = tl.zeros((ROWS, COLUMNS), tl.float64), read(work.entry, NORM.order)
    for first in range(work.start, work.stop, ROWS):
        _, _, total = sum_rows(work, first, work.columns, TILE)
        parts = _join(parts, _as_parts(total, order, ORDER), ORDER)
    tl.store(read(work.entry, NORM.parts) + tl.program_id(0), _join_tile(parts, ORDER))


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
    starts, size, _, share = find_slot(slots, sizes, INDEX, STEPS * BLOCK_ROWS * BLOCK_COLUMNS)
    dtype: tl.constexpr = tl.float64 if starts[0].dtype.element_ty == tl.float64 else tl.float32
    factor = tl.load(factor_ptr).to(dtype)
    if factor == 1:
        return
    first = share * STEPS
    for step in range(tl.minimum(STEPS, count_tiles(size, layout, INDEX, BLOCK_ROWS, BLOCK_COLUMNS) - first)):
        ptrs, masks = locate(starts, size, layout, first + step, BLOCK_ROWS, BLOCK_COLUMNS)
        tl.store(ptrs[0], load_tile(ptrs[0], masks[0], dtype) * factor, masks[0])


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


def sparse_norm_parts(touched: Touched, order: float) -> Tensor:
    """The rows of a repeated id are summed first."""
    parts = torch.empty(touched.programs, dtype=torch.float64, device=touched.device)
    groups = {"NORM": Norm(parts, [order] * touched.tables)}
    touched.visit((sparse_norm_parts_kernel,), groups, ORDER=_ORDERS.get(order, "other"))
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
