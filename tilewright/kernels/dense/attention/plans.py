"""Tiles and plans of dense attention."""

from collections.abc import Iterator
from typing import Any

import torch

from tilewright.kernels.dense.attention.sweeps import Band, band_route, listed_route
from tilewright.kernels.shared.attention.formulas import Statistics
from tilewright.kernels.shared.attention.plans import Problem, Route, attend, can_describe, differentiate, prepared
from tilewright.kernels.shared.attention.tiles import AttentionTile, cautious_gpu_tile
from tilewright.kernels.shared.dot import SMALLEST
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv, power_of_two
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec, dense_strides
from tilewright.runtime.targets import Target

_EVERYTHING = Band(None, None)


def _cpu_sides(owners: int, length: int, backward: bool, is_masked: bool) -> tuple[int, int, int]:
    if owners <= 32:
        # The backward pass sums over a tile's rows, and a dot's sum is never shorter than SMALLEST.
        return SMALLEST if owners > 4 or backward else 4 if owners > 1 else 1, 256, 64
    if owners >= 512:
        return 128, 128, 64
    # A few rows past a whole tile, as a class token leaves, should not cost another one.
    if not is_masked and 0 < length % 64 <= SMALLEST:
        return 64 if backward else 32, 64, SMALLEST
    return 64, 256, 64


@TileChoice
def attention_tile(
    target: Target, heads: int, owners: int, length: int, key_width: int, value_width: int, dtype: torch.dtype,
    backward: bool, is_masked: bool, is_plain: bool, aligned: bool,
) -> AttentionTile:  # fmt: skip
    """`heads` counts those of all samples. Plain attention has no mask tensor, dropout or cap, which take registers."""
    k, v = power_of_two(key_width, SMALLEST), power_of_two(value_width, SMALLEST)
    if target.is_cpu:
        return AttentionTile(*_cpu_sides(owners, length, backward, is_masked), k, v)
    tile = cautious_gpu_tile(target, power_of_two(owners, SMALLEST, 64), k, v, dtype, backward)
    fills_the_card = heads * (owners // 128) >= target.processors
    if is_plain and aligned and fills_the_card and not backward and dtype.itemsize == 2 and max(k, v) <= 128:
        # Twice the queries share each load of keys.
        larger = tile._replace(m=128, n=64, edge=64, warps=8)
        tile = larger if larger.shared_bytes(dtype) <= target.shared_memory else tile
    # As in GEMM, descriptors cost the host time that only a large launch wins back.
    is_large = heads * cdiv(owners, tile.m) >= 2 * target.processors
    return tile._replace(described=target.has_tma and dtype.itemsize == 2 and aligned and is_large)


def _route(plan: Plan, problem: Problem, band: Band, keys_own: bool, backward: bool) -> Route:
    q, k, v, bias, _, softcap, seed, _ = problem
    (batch, heads, owners, _), length = (k if keys_own else q).shape, (q if keys_own else k).shape[2]
    is_plain, aligned = bias is None and softcap is None and seed is None, all(map(can_describe, (q, k, v)))
    sizes, is_masked = (batch * heads, owners, length, q.shape[3], v.shape[3]), bias is not None or band != _EVERYTHING
    tile = attention_tile(plan.target, *sizes, q.dtype, backward, is_masked, is_plain, aligned)
    if keys_own and not (plan.target.is_cpu or plan.target.is_amd or tile.described):
        # Two accumulators, and the pointers of two operands, leave few registers for the scores.
        is_roomy = plan.target.has_tma and max(tile.k, tile.v) <= 64
        # A shorter tile of a bias is not copied ahead.
        n = tile.n if is_roomy and bias is not None and seed is None else SMALLEST
        tile = tile._replace(m=tile.m if is_roomy else min(tile.m, 32), n=n, edge=n)
    band = Band(band.ahead, band.behind) if keys_own else band
    if (flags := problem.bias_for(keys_own)) is None:
        return band_route(tile, band)
    return listed_route(plan, tile, band, flags, owners, length)


def _band(problem: Problem, is_causal: bool, window: int | None) -> Band:
    reach = None if window is None or window >= max(problem.q.shape[2], problem.k.shape[2]) else window - 1
    return Band(reach, 0 if is_causal else reach)


def _empty_heads(plan: Plan, like: Any, width: Any) -> Spec:
    """Dense, with contiguous rows. Heads that lie side by side in `like`, as a projection leaves them, do so here."""
    shape = (*like.shape[:3], width)
    is_interleaved = like.stride(3) == 1 and 0 < like.stride(1) < like.stride(2)
    if not is_interleaved:
        return plan.empty(shape, like.dtype)
    order = (3, 1, 0, 2) if 0 < like.stride(0) < like.stride(2) else (3, 1, 2, 0)
    return plan.empty_strided(shape, dense_strides(shape, order), like.dtype)


def _heads_as_queries(x: Spec, key_heads: int) -> Spec:
    """Of one query a head, whose axes are (batch, heads, 1, any). An axis that broadcasts goes on doing so."""
    batch, heads, _, width = x.shape
    if heads == 1:
        return x
    group, (batch_stride, head_stride, _, stride) = heads // key_heads, x.strides
    return x.as_strided((batch, key_heads, group, width), (batch_stride, head_stride * group, head_stride, stride))


@planned
def attention(
    plan: Plan, q: Spec, k: Spec, v: Spec, bias: Spec | None, seed: Spec | None,
    dropout_p: float, is_causal: bool, scale: float | None, window: int | None, softcap: float | None,
) -> Iterator[tuple[Spec, Spec, Spec]]:  # fmt: skip
    """The result, and the two statistics of each row that the backward pass needs."""
    largest, reciprocal = (plan.empty(q.shape[:3], accumulator_dtype(q.dtype)) for _ in range(2))
    yield (out := _empty_heads(plan, q, v.shape[3])), largest, reciprocal
    problem = Problem.checked(q, k, v, bias, scale, softcap, seed, dropout_p)
    forward_into(plan, out, Statistics(largest, reciprocal), problem, is_causal, window)


def forward_into(
    plan: Plan, out: Spec, statistics: Statistics, problem: Problem, is_causal: bool, window: int | None
) -> None:
    problem = prepared(plan, problem)
    (q, k, _, bias, *_), band = problem, _band(problem, is_causal, window)
    if q.shape[2] == 1 and problem.group > 1 and band == _EVERYTHING:
        # In decoding, the heads that share keys make one tile, so that those are read once.
        q, out = _heads_as_queries(q, k.shape[1]), _heads_as_queries(out, k.shape[1])
        problem = problem._replace(q=q, bias=None if bias is None else _heads_as_queries(bias, k.shape[1]))
    attend(plan, problem, _route(plan, problem, band, False, False), out, statistics)


@planned
def attention_backward(
    plan: Plan, grad: Spec, out: Spec, largest: Spec, reciprocal: Spec, for_bias: bool,
    q: Spec, k: Spec, v: Spec, bias: Spec | None, seed: Spec | None,
    dropout_p: float, is_causal: bool, scale: float | None, window: int | None, softcap: float | None,
) -> Iterator[tuple[Spec, Spec, Spec, Spec | None]]:  # fmt: skip
    dq, dk, dv = (_empty_heads(plan, x, x.shape[3]) for x in (q, k, v))
    yield (grads := (dq, dk, dv, plan.empty(bias.shape, bias.dtype) if for_bias and bias is not None else None))
    problem = Problem.checked(q, k, v, bias, scale, softcap, seed, dropout_p)
    backward_into(plan, grads, grad, (out, largest, reciprocal), problem, is_causal, window)


def backward_into(
    plan: Plan, grads: tuple[Spec, Spec, Spec, Spec | None], grad: Spec, results: tuple[Spec, Spec, Spec],
    problem: Problem, is_causal: bool, window: int | None,
) -> None:  # fmt: skip
    problem, band = prepared(plan, problem), _band(problem, is_causal, window)
    differentiate(plan, problem, lambda keys_own: _route(plan, problem, band, keys_own, True), grad, results, grads)
