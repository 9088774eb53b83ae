"""Attention over the pairs that a sparse mask holds: the sweep through the lists of attention_layout.py."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared.attention.formulas import Statistics
from tilewright.kernels.shared.attention.plans import Problem, Route, attend, differentiate, prepared
from tilewright.kernels.shared.attention.tiles import AttentionTile, cautious_gpu_tile
from tilewright.kernels.shared.dot import SMALLEST
from tilewright.kernels.shared.math import cdiv
from tilewright.kernels.sparse.attention_layout import Sweep
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import accumulator_dtype, power_of_two
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target


class Listed(NamedTuple):
    """A `Sweep` as a kernel takes it. The strides are those of `bounds`. Keys are either the owners or the visits."""

    bounds: Any
    visited: Any
    low: Any
    high: Any
    batch_stride: int
    head_stride: int
    padded_owners: Any
    padded_visits: Any
    keys: int
    tile: tl.constexpr


@triton.jit
def _span(sweep, owners, length, PARTIAL: tl.constexpr, STEPS: tl.constexpr):
    """The whole steps of full visits, which need no mask, or if PARTIAL, the rest of the tile's list."""
    bounds_ptr = sweep.bounds + owners.batch * sweep.batch_stride + owners.head * sweep.head_stride
    bounds_ptr += owners.first // sweep.tile * 3
    first = tl.load(bounds_ptr)
    stop = first + (tl.load(bounds_ptr + 1) - first) // STEPS[0] * STEPS[0]
    if PARTIAL:
        first, stop = stop, tl.load(bounds_ptr + 2)
    return cdiv(stop - first, STEPS[PARTIAL]), (first, stop)


@triton.jit
def _visit(sweep, route, step, owners, length, PARTIAL: tl.constexpr, STEPS: tl.constexpr):
    first, stop = route
    STEP: tl.constexpr = STEPS[PARTIAL]
    places = first + tl.cast(step, tl.int32) * STEP + tl.arange(0, STEP)
    if PARTIAL:
        present = places < stop
    else:
        present = tl.full((STEP,), 1, tl.int1)
    rows = tl.load(sweep.visited + places, present, other=0).to(owners.rows.dtype)
    if sweep.padded_visits is not None:
        present &= tl.load(sweep.padded_visits + owners.batch * sweep.keys + rows, present, other=1) == 0
    if PARTIAL:
        place = (owners.rows % sweep.tile).to(tl.int32)
        words = tl.load(sweep.low + places, present, other=0)[None, :]
        if sweep.tile > 32:
            words = tl.where(place[:, None] < 32, words, tl.load(sweep.high + places, present, other=0)[None, :])
        allowed = ((words >> (place & 31)[:, None]) & 1) != 0
    else:
        allowed = tl.broadcast_to(present[None, :], (owners.rows.shape[0], STEP))
    if sweep.padded_owners is not None:
        padding = tl.load(sweep.padded_owners + owners.batch * sweep.keys + owners.rows, owners.present, other=1)
        allowed &= (padding == 0)[:, None]
    return first, rows, present, allowed


@TileChoice
def sparse_attention_tile(
    target: Target, owners: int, key_width: int, value_width: int, dtype: torch.dtype, backward: bool
) -> AttentionTile:
    """`owners` is the size of the mask's own tiles, which `m` must divide."""
    k, v = power_of_two(key_width, SMALLEST), power_of_two(value_width, SMALLEST)
    if target.is_cpu:
        return AttentionTile(owners, 64, 64, k, v)
    return cautious_gpu_tile(target, owners, k, v, dtype, backward)


class Masks(NamedTuple):
    """Head `h` of sample `b` takes the mask numbered `b * per_sample + h * per_head`. `padding` is (batch, keys)."""

    by_queries: Sweep
    by_keys: Sweep
    per_sample: int
    per_head: int
    padding: Any


def _route(plan: Plan, problem: Problem, masks: Masks, keys_own: bool, backward: bool) -> Route:
    (q, k, v, *_), sweep = problem, masks.by_keys if keys_own else masks.by_queries
    tile = sparse_attention_tile(plan.target, sweep.owners, q.shape[3], v.shape[3], q.dtype, backward)
    padding, each = None if masks.padding is None else plan.contiguous(masks.padding), 3 * sweep.bounds.shape[1]
    padded: tuple[Spec | None, Spec | None] = (padding, None) if keys_own else (None, padding)
    listed = Listed(
        *sweep, masks.per_sample * each, masks.per_head * each, *padded, k.shape[2], tl.constexpr(sweep.owners)
    )
    return Route(tile, listed, _span, _visit, gathers=True)


@planned
def attention(plan: Plan, problem: Problem, masks: Masks) -> Iterator[tuple[Spec, Spec, Spec]]:
    """The result, and the two statistics of each row that the backward pass needs. All are contiguous."""
    rows, dtype = problem.q.shape[:3], problem.q.dtype
    largest, reciprocal = (plan.empty(rows, accumulator_dtype(dtype)) for _ in range(2))
    yield (out := plan.empty((*rows, problem.v.shape[3]), dtype)), largest, reciprocal
    problem = prepared(plan, problem)
    attend(plan, problem, _route(plan, problem, masks, False, False), out, Statistics(largest, reciprocal))


@planned
def attention_backward(
    plan: Plan, problem: Problem, masks: Masks, for_bias: bool, grad: Spec, results: tuple[Spec, Spec, Spec]
) -> Iterator[tuple[Spec, Spec, Spec, Spec | None]]:
    dq, dk, dv = (plan.empty(x.shape, x.dtype) for x in problem[:3])
    yield (grads := (dq, dk, dv, plan.empty(problem.bias.shape, problem.bias.dtype) if for_bias else None))
    problem = prepared(plan, problem)
    differentiate(plan, problem, lambda keys_own: _route(plan, problem, masks, keys_own, True), grad, results, grads)
