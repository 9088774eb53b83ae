"""Attention over the pairs that a mask allows, with online softmax.

Results are contiguous. Of each query, the forward pass keeps its largest score and the reciprocal of its weights' sum:
their logarithm would lose the sum beside a huge bias. The gradients recompute the weights, and each row of them has one
owner, so nothing is added atomically.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared.dot import zeros_for
from tilewright.kernels.shared.math import divide, widen
from tilewright.kernels.sparse.attention.formulas import (
    Matrix,
    apply_bias,
    finite,
    head_of,
    load_rows,
    locate,
    product,
    row_products,
    score_gradients,
    span_of,
    store_rows,
    visit,
    weigh,
)

_COUNTS = ("heads", "group", "queries", "keys", "mask_batch_stride", "mask_head_stride")


@triton.jit(do_not_specialize=_COUNTS)
def attention_kernel(
    q_heads, k_heads, v_heads, key_width, value_width, heads, group, queries, keys, scale: tl.float64,
    padding_ptr, bias, sweep, mask_batch_stride, mask_head_stride, statistics, out_ptr,
    SCALED: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr, OWNERS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    batch, head, first_owner = locate(queries, heads, BLOCK_M, INDEX)
    owners = first_owner + tl.arange(0, BLOCK_M)
    in_owners = owners < queries
    k_head = head_of(k_heads, batch, head // group, key_width)
    v_head = head_of(v_heads, batch, head // group, value_width)
    bounds_ptr = sweep.bounds + batch * mask_batch_stride + head * mask_head_stride
    if padding_ptr is not None:
        padding_ptr += batch * keys
    q = load_rows(head_of(q_heads, batch, head, key_width), owners, in_owners, BLOCK_K)

    acc = zeros_for(q.dtype, BLOCK_M, BLOCK_V)
    factor = tl.cast(scale, acc.dtype)
    largest, total = tl.full((BLOCK_M,), float("-inf"), acc.dtype), tl.zeros((BLOCK_M,), acc.dtype)
    for PARTIAL in tl.static_range(2):
        first, stop = span_of(bounds_ptr, first_owner, PARTIAL, OWNERS, BLOCK_N)
        for at in range(first, stop, BLOCK_N):
            rows, present, allowed = visit(sweep, at, stop, owners, padding_ptr, PARTIAL, OWNERS, BLOCK_N)
            scores = row_products(q, load_rows(k_head, rows, present, BLOCK_K), PRECISION)
            scores, allowed = apply_bias(scores, allowed, bias, batch, head, owners, rows, in_owners, factor)
            scores = tl.where(allowed, scores, float("-inf"))
            # A NaN score drops out of the maximum, and still reaches the sums through its weight.
            raised = tl.maximum(largest, tl.max(scores, 1))
            origin = tl.where(raised == float("-inf"), 0, raised)
            weights, decay = weigh(scores - origin[:, None], factor, SCALED), weigh(largest - origin, factor, SCALED)
            largest, total = raised, total * decay + tl.sum(weights, 1)
            v = load_rows(v_head, rows, present, BLOCK_V)
            acc = product(weights, v, acc * decay[:, None], PRECISION)

    has_keys = total != 0
    reciprocal = tl.where(has_keys, divide(tl.full((BLOCK_M,), 1, acc.dtype), tl.where(has_keys, total, 1)), 0)
    places = (batch * heads + head) * queries + owners
    store_rows(out_ptr, places, in_owners, v_head.width, tl.where(has_keys[:, None], acc * reciprocal[:, None], 0))
    tl.store(statistics.largest + places, tl.where(has_keys, largest, 0), in_owners)
    tl.store(statistics.reciprocal + places, reciprocal, in_owners)


@triton.jit(do_not_specialize=_COUNTS)
def attention_query_gradient_kernel(
    q_heads, k_heads, v_heads, key_width, value_width, heads, group, queries, keys, scale: tl.float64,
    padding_ptr, bias, sweep, mask_batch_stride, mask_head_stride, statistics, grad_heads, out_ptr, dq_ptr,
    SCALED: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr, OWNERS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Also stores `statistics.delta`."""
    batch, head, first_owner = locate(queries, heads, BLOCK_M, INDEX)
    owners = first_owner + tl.arange(0, BLOCK_M)
    in_owners = owners < queries
    places = (batch * heads + head) * queries + owners
    k_head = head_of(k_heads, batch, head // group, key_width)
    v_head = head_of(v_heads, batch, head // group, value_width)
    bounds_ptr = sweep.bounds + batch * mask_batch_stride + head * mask_head_stride
    if padding_ptr is not None:
        padding_ptr += batch * keys
    q = load_rows(head_of(q_heads, batch, head, key_width), owners, in_owners, BLOCK_K)
    grad = load_rows(head_of(grad_heads, batch, head, value_width), owners, in_owners, BLOCK_V)
    out = load_rows(Matrix(out_ptr, v_head.width, v_head.width), places, in_owners, BLOCK_V)
    delta = tl.sum(widen(grad) * widen(out), 1)
    largest = tl.load(statistics.largest + places, in_owners, other=0)
    reciprocal = tl.load(statistics.reciprocal + places, in_owners, other=0)

    dq, excess = zeros_for(q.dtype, BLOCK_M, BLOCK_K), tl.zeros_like(delta)
    # In 16 bits the weights' own rounding is as large, and a GPU has no registers to spare.
    CORRECTS: tl.constexpr = q.dtype == tl.float32
    mean_key = tl.zeros_like(dq)
    factor = tl.cast(scale, dq.dtype)
    for PARTIAL in tl.static_range(2):
        first, stop = span_of(bounds_ptr, first_owner, PARTIAL, OWNERS, BLOCK_N)
        for at in range(first, stop, BLOCK_N):
            rows, present, allowed = visit(sweep, at, stop, owners, padding_ptr, PARTIAL, OWNERS, BLOCK_N)
            k = load_rows(k_head, rows, present, BLOCK_K)
            scores = row_products(q, k, PRECISION)
            scores, allowed = apply_bias(scores, allowed, bias, batch, head, owners, rows, in_owners, factor)
            v = load_rows(v_head, rows, present, BLOCK_V)
            weights, score_grads = score_gradients(
                scores, allowed, row_products(grad, v, PRECISION),
                largest[:, None], reciprocal[:, None], delta[:, None], factor, SCALED,
            )  # fmt: skip
            if PARTIAL or bias is not None:
                k = finite(k)
            dq = product(score_grads, k, dq, PRECISION)
            if CORRECTS:
                excess += tl.sum(score_grads, 1)
                mean_key = product(weights, k, mean_key, PRECISION)
    if CORRECTS:
        # A row's score gradients should add up to zero. What they do add up to is the rounding in `delta`.
        delta, dq = delta + excess, dq - excess[:, None] * mean_key
    tl.store(statistics.delta + places, delta, in_owners)
    store_rows(dq_ptr, places, in_owners, k_head.width, dq * factor)


@triton.jit(do_not_specialize=_COUNTS)
def attention_key_gradient_kernel(
    q_heads, k_heads, v_heads, key_width, value_width, heads, group, queries, keys, scale: tl.float64,
    padding_ptr, bias, sweep, mask_batch_stride, mask_head_stride, statistics, grad_heads, dk_ptr, dv_ptr,
    SCALED: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr, OWNERS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """The gradients of keys and values, summed over the query heads that share them. Scores are transposed here."""
    batch, key_head, first_owner = locate(keys, heads // group, BLOCK_M, INDEX)
    owners = first_owner + tl.arange(0, BLOCK_M)
    in_owners = owners < keys
    k_head, v_head = head_of(k_heads, batch, key_head, key_width), head_of(v_heads, batch, key_head, value_width)
    k, v = load_rows(k_head, owners, in_owners, BLOCK_K), load_rows(v_head, owners, in_owners, BLOCK_V)

    dk, dv = zeros_for(k.dtype, BLOCK_M, BLOCK_K), zeros_for(k.dtype, BLOCK_M, BLOCK_V)
    factor = tl.cast(scale, dk.dtype)
    for member in range(group):
        head = key_head * group + member
        q_head, grad_head = head_of(q_heads, batch, head, key_width), head_of(grad_heads, batch, head, value_width)
        bounds_ptr = sweep.bounds + batch * mask_batch_stride + head * mask_head_stride
        for PARTIAL in tl.static_range(2):
            first, stop = span_of(bounds_ptr, first_owner, PARTIAL, OWNERS, BLOCK_N)
            for at in range(first, stop, BLOCK_N):
                rows, present, allowed = visit(sweep, at, stop, owners, None, PARTIAL, OWNERS, BLOCK_N)
                q, grad = load_rows(q_head, rows, present, BLOCK_K), load_rows(grad_head, rows, present, BLOCK_V)
                scores = row_products(k, q, PRECISION)
                scores, allowed = apply_bias(scores, allowed, bias, batch, head, owners, rows, in_owners, factor)
                places = (batch * heads + head) * queries + rows
                weights, score_grads = score_gradients(
                    scores, allowed, row_products(v, grad, PRECISION),
                    tl.load(statistics.largest + places, present, other=0)[None, :],
                    tl.load(statistics.reciprocal + places, present, other=0)[None, :],
                    tl.load(statistics.delta + places, present, other=0)[None, :], factor, SCALED,
                )  # fmt: skip
                dv = product(weights, grad, dv, PRECISION)
                dk = product(score_grads, q, dk, PRECISION)

    if padding_ptr is not None:
        is_padding = tl.load(padding_ptr + batch * keys + owners, in_owners, other=1)[:, None] != 0
        dk, dv = tl.where(is_padding, 0, dk), tl.where(is_padding, 0, dv)
    results = (batch * (heads // group) + key_head) * keys + owners
    store_rows(dk_ptr, results, in_owners, k_head.width, dk * factor)
    store_rows(dv_ptr, results, in_owners, v_head.width, dv)
