"""Tiles and plans of sparse attention and its gradients."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.kernels.shared.dot import SMALLEST, DotTile, dot_precision
from tilewright.kernels.sparse.attention.formulas import Bias, Heads, Statistics
from tilewright.kernels.sparse.attention.kernels import (
    attention_kernel,
    attention_key_gradient_kernel,
    attention_query_gradient_kernel,
)
from tilewright.kernels.sparse.attention.layout import Sweep
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv, index_type, multiples_of_8, power_of_two
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target


class AttentionTile(NamedTuple):
    """A program owns `m` rows, and visits `n` at a step. `k` and `v` hold the widths of keys and of values."""

    m: int
    n: int
    k: int
    v: int
    warps: int = 4
    stages: int = 1

    def options(self, target: Target, dtype: torch.dtype) -> dict[str, int]:
        return DotTile(self.m, self.n, self.k, self.warps, self.stages).options(target, dtype) | {"BLOCK_V": self.v}

    def shared_bytes(self, dtype: torch.dtype) -> int:
        """An upper bound: the owners' rows, each stage's visited rows, and a tile of scores."""
        return ((self.m + self.n * self.stages) * (self.k + self.v) + self.m * self.n) * dtype.itemsize


@TileChoice
def attention_tile(
    target: Target, owners: int, key_width: int, value_width: int, dtype: torch.dtype, backward: bool
) -> AttentionTile:
    """`owners` is the size of the mask's own tiles, which `m` must divide."""
    k, v = power_of_two(key_width, SMALLEST), power_of_two(value_width, SMALLEST)
    if target.is_cpu:
        return AttentionTile(owners, 64, k, v)
    # Registers hold the accumulators, and in the backward pass two tiles of scores besides.
    row_bytes = max(k, v) * dtype.itemsize * (2 if backward else 1)
    m = owners if dtype.itemsize == 2 and row_bytes <= 512 else min(owners, 32)
    n = 64 if dtype.itemsize == 2 and row_bytes <= 128 else 32 if row_bytes <= 256 else SMALLEST
    if not (target.has_tma or target.is_amd):
        # Before sm_90 the operands of a product pass through registers too.
        n = min(n, SMALLEST if backward else 32)
    # The first stage goes to the indices, so copying rows ahead takes three.
    tile = AttentionTile(m, n, k, v, 8 if row_bytes > 512 else 4, 1 if target.is_amd else 3)
    for smaller in ({"n": SMALLEST}, {"m": SMALLEST}, {"stages": 1}):
        if tile.shared_bytes(dtype) > target.shared_memory:
            tile = tile._replace(**smaller)
    return tile


class Problem(NamedTuple):
    """`padding` is (batch, keys), and `bias` broadcasts to the scores. Flags in either are uint8.

    Head `h` of sample `b` takes the mask numbered `b * masks_per_sample + h * masks_per_head`.
    Unless a float bias is added, the scale must be positive.
    """

    q: Any
    k: Any
    v: Any
    padding: Any
    bias: Any
    scale: float
    masks_per_sample: int
    masks_per_head: int


@planned
def attention(plan: Plan, problem: Problem, by_queries: Sweep) -> Iterator[tuple[Spec, Spec, Spec]]:
    """The result, and the two statistics of each row that the backward pass needs."""
    rows, dtype = problem.q.shape[:3], problem.q.dtype
    largest, reciprocal = (plan.empty(rows, accumulator_dtype(dtype)) for _ in range(2))
    yield (out := plan.empty((*rows, problem.v.shape[3]), dtype)), largest, reciprocal
    statistics = Statistics(largest, reciprocal)
    _launch(plan, attention_kernel, _prepared(plan, problem), by_queries, statistics, None, out_ptr=out)


@planned
def attention_backward(
    plan: Plan, problem: Problem, by_queries: Sweep, by_keys: Sweep, grad: Spec, *results: Spec
) -> tuple[Spec, Spec, Spec]:
    dq, dk, dv = (plan.empty(x.shape, x.dtype) for x in (problem.q, problem.k, problem.v))
    problem, grad = _prepared(plan, problem), _with_contiguous_rows(plan, grad)
    out, largest, reciprocal = map(plan.contiguous, results)
    statistics = Statistics(largest, reciprocal, delta=plan.empty_like(largest))
    _launch(plan, attention_query_gradient_kernel, problem, by_queries, statistics, grad, out_ptr=out, dq_ptr=dq)
    _launch(plan, attention_key_gradient_kernel, problem, by_keys, statistics, grad, dk_ptr=dk, dv_ptr=dv)
    return dq, dk, dv


def _with_contiguous_rows(plan: Plan, x: Spec) -> Spec:
    """Rows are gathered many times, so one copy costs less than reading them an element at a time."""
    return x if x.stride(3) == 1 else plan.contiguous(x)


def _prepared(plan: Plan, problem: Problem) -> Problem:
    q, k, v = (_with_contiguous_rows(plan, x) for x in (problem.q, problem.k, problem.v))
    padding = None if problem.padding is None else plan.contiguous(problem.padding)
    bias = None if problem.bias is None else problem.bias.expand((*q.shape[:3], k.shape[2]))
    return problem._replace(q=q, k=k, v=v, padding=padding, bias=bias)


def _heads(target: Target, x: Spec) -> Heads:
    batch_stride, head_stride, row_stride, _ = x.stride()
    multiples = multiples_of_8(target, batch_stride, head_stride, row_stride, x.shape[3])
    return Heads(x, batch_stride, head_stride, row_stride, tl.constexpr(8 if multiples and all(multiples) else 1))


def _launch(
    plan: Plan, kernel: Any, problem: Problem, sweep: Sweep, statistics: Statistics, grad: Spec | None, **results: Spec
) -> None:
    q, k, v, padding, bias, scale, masks_per_sample, masks_per_head = problem
    keys_own, target = kernel is attention_key_gradient_kernel, plan.target
    batch, owner_heads, owners, _ = (k if keys_own else q).shape
    tile = attention_tile(target, sweep.owners, q.shape[3], v.shape[3], q.dtype, grad is not None)
    operands = {"q_heads": q, "k_heads": k, "v_heads": v, "grad_heads": grad}
    bounds_per_mask = 3 * sweep.bounds.shape[1]
    plan.launch(
        kernel,
        (batch * owner_heads * cdiv(owners, tile.m),),
        **{name: _heads(target, x) for name, x in operands.items() if x is not None},
        key_width=q.shape[3],
        value_width=v.shape[3],
        heads=q.shape[1],
        group=q.shape[1] // max(k.shape[1], 1),
        queries=q.shape[2],
        keys=k.shape[2],
        scale=scale,
        padding_ptr=padding,
        bias=None if bias is None else Bias(bias, *(bias.mT if keys_own else bias).stride()),
        sweep=sweep,
        mask_batch_stride=masks_per_sample * bounds_per_mask,
        mask_head_stride=masks_per_head * bounds_per_mask,
        statistics=statistics,
        **results,
        SCALED=bias is not None and bias.is_floating_point(),
        PRECISION=dot_precision(target, q.dtype, "matmul"),
        INDEX=index_type(q, k, v, grad, bias, sweep.bounds, statistics.largest, *results.values()),
        OWNERS=sweep.owners,
        **tile.options(target, q.dtype),
    )
