"""Max pooling over a neighbour array. Features are contiguous (sites, width)."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import cdiv, multiples_of_8, power_of_two
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target


@triton.jit
def _locate(width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    program, blocks = tl.program_id(0).to(tl.int64), math.cdiv(width, COLUMNS)
    return program // blocks * ROWS + tl.arange(0, ROWS), program % blocks * COLUMNS + tl.arange(0, COLUMNS)


@triton.jit
def _neighbours(neighbours_ptr, tap, sites, count, columns, width):
    """Each site's neighbour through a tap, the offsets of that neighbour's features, and which of them exist."""
    rows = tl.load(neighbours_ptr + tap * count + sites, sites < count, other=-1)
    offsets = (tl.maximum(rows, 0).to(tl.int64) * width)[:, None] + columns[None, :]
    return rows, offsets, (rows >= 0)[:, None] & (columns < width)[None, :]


@triton.jit(do_not_specialize=["count", "taps"])
def sparse_max_pool_kernel(
    out_ptr, argmax_ptr, x_ptr, neighbours_ptr, count: tl.int64, taps, width,
    MULTIPLES_OF_8: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """`argmax` gets the row of each maximum. As in torch, that is the first of equal values, or the last NaN."""
    if MULTIPLES_OF_8 is not None:
        (width,) = math.assume_multiples_of_8((width,), MULTIPLES_OF_8, 0)
    sites, columns = _locate(width, ROWS, COLUMNS)
    best = math.widen(tl.zeros((ROWS, COLUMNS), x_ptr.dtype.element_ty))
    argmax = tl.full((ROWS, COLUMNS), -1, tl.int32)
    for tap in range(taps):
        rows, offsets, present = _neighbours(neighbours_ptr, tap, sites, count, columns, width)
        if tl.max(rows) >= 0:
            values = math.widen(tl.load(x_ptr + offsets, present, other=0))
            is_best = present & ((argmax < 0) | (values > best) | (values != values))
            best, argmax = tl.where(is_best, values, best), tl.where(is_best, rows[:, None], argmax)
    own, mask = sites[:, None] * width + columns[None, :], (sites < count)[:, None] & (columns < width)[None, :]
    tl.store(out_ptr + own, best, mask)
    tl.store(argmax_ptr + own, argmax, mask)


@triton.jit(do_not_specialize=["count", "taps"])
def sparse_max_pool_grad_kernel(
    out_ptr, argmax_ptr, grad_ptr, reverse_ptr, count: tl.int64, taps, width,
    MULTIPLES_OF_8: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Each input site sums the gradients of the windows whose maximum it is."""
    if MULTIPLES_OF_8 is not None:
        (width,) = math.assume_multiples_of_8((width,), MULTIPLES_OF_8, 0)
    sites, columns = _locate(width, ROWS, COLUMNS)
    total = math.widen(tl.zeros((ROWS, COLUMNS), grad_ptr.dtype.element_ty))
    for tap in range(taps):
        rows, offsets, present = _neighbours(reverse_ptr, tap, sites, count, columns, width)
        if tl.max(rows) >= 0:
            is_maximum = tl.load(argmax_ptr + offsets, present, other=-1) == sites.to(tl.int32)[:, None]
            total += tl.where(is_maximum, math.widen(tl.load(grad_ptr + offsets, present, other=0)), 0)
    mask = (sites < count)[:, None] & (columns < width)[None, :]
    tl.store(out_ptr + sites[:, None] * width + columns[None, :], total, mask)


class SiteTile(NamedTuple):
    """A tap is skipped if none of the `rows` sites has a neighbour there."""

    rows: int
    columns: int
    num_warps: int = 4


@TileChoice
def sparse_pool_tile(target: Target, width: int) -> SiteTile:
    if target.is_cpu:
        return SiteTile(1, 16 if width <= 16 else 64)
    # Eight elements a thread make one 128-bit load of a 16-bit operand.
    columns = power_of_two(width, 8, 256)
    return SiteTile(4 * target.warp_size * 8 // columns, columns)


@planned
def max_pool(plan: Plan, x: Spec, neighbours: Spec, reverse: Spec) -> Iterator[tuple[Spec, Spec]]:
    """Only the gradient reads `reverse`."""
    size = (neighbours.shape[1], x.shape[1])
    out, argmax = plan.empty(size, x.dtype), plan.empty(size, torch.int32)
    yield out, argmax
    x = plan.contiguous(x)
    _launch(plan, sparse_max_pool_kernel, out, argmax, len(neighbours), x_ptr=x, neighbours_ptr=neighbours)


@planned
def max_pool_grad(plan: Plan, grad: Spec, argmax: Spec, reverse: Spec) -> Iterator[Spec]:
    yield (out := plan.empty((reverse.shape[1], grad.shape[1]), grad.dtype))
    grad = plan.contiguous(grad)
    _launch(plan, sparse_max_pool_grad_kernel, out, argmax, len(reverse), grad_ptr=grad, reverse_ptr=reverse)


def _launch(plan: Plan, kernel: Any, out: Spec, argmax: Spec, taps: int, **inputs: Spec) -> None:
    count, width = out.shape
    tile = sparse_pool_tile(plan.target, width)
    plan.launch(
        kernel, (cdiv(count, tile.rows) * cdiv(width, tile.columns),),
        out_ptr=out, argmax_ptr=argmax, **inputs, count=count, taps=taps, width=width,
        MULTIPLES_OF_8=multiples_of_8(plan.target, width),
        ROWS=tile.rows, COLUMNS=tile.columns, num_warps=tile.num_warps,
    )  # fmt: skip
