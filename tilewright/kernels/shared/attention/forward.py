"""Attention's forward pass, with online softmax.

Of each query it keeps the largest score and the reciprocal of the weights' sum, for the backward pass. Their logarithm
would lose the sum beside a huge bias.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared.attention.formulas import (
    apply_bias,
    cap,
    head_of,
    kept_pairs,
    load_rows,
    load_visited,
    new_product,
    owners_of,
    product,
    store_rows,
    weigh,
)
from tilewright.kernels.shared.dot import share_of_steps, zeros_for
from tilewright.kernels.shared.math import cdiv, divide, finite_shift

COUNTS = ("heads", "group", "queries", "keys", "sweep")


@triton.jit
def _normalized(acc, total, gain):
    """The result, and the reciprocal of the sum. Both are zero for a query that sees no key."""
    has_keys = total != 0
    reciprocal = tl.where(has_keys, divide(tl.full(total.shape, 1, acc.dtype), tl.where(has_keys, total, 1)), 0)
    return tl.where(has_keys[:, None], acc * (reciprocal * gain)[:, None], 0), reciprocal


@triton.jit(do_not_specialize=COUNTS)
def attention_kernel(
    q_heads, k_heads, v_heads, k_described, v_described, out_heads, statistics, bias, dropout, sweep,
    heads, group, queries, keys, splits, scale: tl.float64, softcap: tl.float64, gain: tl.float64,
    SPAN: tl.constexpr, VISIT: tl.constexpr, GATHERS: tl.constexpr, ALWAYS_BIASED: tl.constexpr, UNIT: tl.constexpr,
    CAPS: tl.constexpr, SCALED: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, STEPS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Each of `splits` programs takes a share of a tile's keys. A head's results hold all queries of each split."""
    queries, keys = queries // UNIT * UNIT, keys // UNIT * UNIT
    program, tiles = tl.program_id(0).to(INDEX), cdiv(queries, BLOCK_M)
    split, program = program % splits, program // splits
    batch, head = program // tiles // heads, program // tiles % heads
    # Late tiles go first, since a causal mask gives them the most work.
    owners = owners_of(batch, head, tiles - 1 - program % tiles, queries, BLOCK_M)
    k_head, v_head = head_of(k_heads, batch, head // group), head_of(v_heads, batch, head // group)
    q = load_rows(head_of(q_heads, batch, head), owners.rows, owners.present, BLOCK_K)

    acc = zeros_for(q.dtype, BLOCK_M, BLOCK_V)
    factor, limit = tl.cast(scale, acc.dtype), tl.cast(softcap, acc.dtype)
    largest, total = tl.full((BLOCK_M,), float("-inf"), acc.dtype), tl.zeros((BLOCK_M,), acc.dtype)
    for PARTIAL in tl.static_range(2):
        steps, route = SPAN(sweep, owners, keys, PARTIAL, STEPS)
        first_step, stop = share_of_steps(steps, split, splits)
        for step in range(first_step, stop):
            first, rows, present, allowed = VISIT(sweep, route, step, owners, keys, PARTIAL, STEPS)
            k = load_visited(k_head, k_described, first, rows, present, BLOCK_K)
            scores = cap(new_product(q, k.T, PRECISION), factor, limit, CAPS, SCALED)
            if bias is not None and (PARTIAL or ALWAYS_BIASED):
                scores, allowed = apply_bias(scores, allowed, bias, owners, rows, present, GATHERS)
            scores = tl.where(allowed, scores, float("-inf"))
            # A NaN score drops out of the maximum, and still reaches the sums through its weight.
            raised = tl.maximum(largest, tl.max(scores, 1))
            origin = finite_shift(raised)
            weights, decay = weigh(scores - origin[:, None], factor, SCALED), weigh(largest - origin, factor, SCALED)
            largest, total = raised, total * decay + tl.sum(weights, 1)
            if dropout is not None:
                places = (batch * heads + head) * queries + owners.rows
                weights = tl.where(kept_pairs(dropout, places, rows, 0), weights, 0)
            v = load_visited(v_head, v_described, first, rows, present, BLOCK_V)
            acc = product(weights, v, acc * decay[:, None], PRECISION)

    out, reciprocal = _normalized(acc, total, tl.cast(gain, acc.dtype))
    store_rows(head_of(out_heads, batch, head), split * queries + owners.rows, owners.present, out)
    results = ((batch * heads + head) * splits + split) * queries + owners.rows
    tl.store(statistics.largest + results, finite_shift(largest), owners.present)
    tl.store(statistics.reciprocal + results, reciprocal, owners.present)


@triton.jit(do_not_specialize=["heads", "queries", "splits"])
def join_splits_kernel(
    part_heads, part_statistics, out_heads, statistics, heads, queries, splits, scale: tl.float64,
    SCALED: tl.constexpr, INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """The mean of the splits' results, each weighted by the sum of its own weights."""
    program, tiles = tl.program_id(0).to(INDEX), cdiv(queries, BLOCK_M)
    batch, head = program // tiles // heads, program // tiles % heads
    owners = owners_of(batch, head, program % tiles, queries, BLOCK_M)
    acc = zeros_for(part_heads.ptr.dtype.element_ty, BLOCK_M, BLOCK_V)
    factor = tl.cast(scale, acc.dtype)
    largest, total = tl.full((BLOCK_M,), float("-inf"), acc.dtype), tl.zeros((BLOCK_M,), acc.dtype)
    for split in range(splits):
        parts = ((batch * heads + head) * splits + split) * queries + owners.rows
        reciprocal = tl.load(part_statistics.reciprocal + parts, owners.present, other=0)
        own = tl.load(part_statistics.largest + parts, reciprocal != 0, other=float("-inf"))
        raised = tl.maximum(largest, own)
        origin = finite_shift(raised)
        weight = divide(weigh(own - origin, factor, SCALED), tl.where(reciprocal != 0, reciprocal, 1))
        decay = weigh(largest - origin, factor, SCALED)
        part = load_rows(head_of(part_heads, batch, head), split * queries + owners.rows, owners.present, BLOCK_V)
        largest, total, acc = raised, total * decay + weight, acc * decay[:, None] + part * weight[:, None]
    out, reciprocal = _normalized(acc, total, 1)
    store_rows(head_of(out_heads, batch, head), owners.rows, owners.present, out)
    results = (batch * heads + head) * queries + owners.rows
    tl.store(statistics.largest + results, finite_shift(largest), owners.present)
    tl.store(statistics.reciprocal + results, reciprocal, owners.present)
