"""Attention over the pairs that a mask allows, with online softmax.

Strides are (batch, head, row), and rows are contiguous. Results are contiguous. Of each query, the forward pass keeps
its largest score and the reciprocal of its weights' sum: their logarithm would lose the sum beside a huge bias.
The gradients recompute the weights, and each row of them has one owner, so nothing is added atomically.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared.dot import zeros_for
from tilewright.kernels.shared.math import assume_multiples_of_8, divide, widen
from tilewright.kernels.sparse.attention.formulas import (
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
    q_ptr, k_ptr, v_ptr, q_strides, k_strides, v_strides, widths, heads, group, queries, keys, scale: tl.float64,
    padding_ptr, bias_ptr, bias_strides, mask_batch_stride, mask_head_stride, bounds_ptr, lists,
    out_ptr, largest_ptr, reciprocal_ptr,
    SCALED: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr, OWNERS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    if MULTIPLES_OF_8 is not None:
        widths, q_strides = (
            assume_multiples_of_8(widths, MULTIPLES_OF_8, 0),
            assume_multiples_of_8(q_strides, MULTIPLES_OF_8, 2),
        )
        k_strides, v_strides = (
            assume_multiples_of_8(k_strides, MULTIPLES_OF_8, 5),
            assume_multiples_of_8(v_strides, MULTIPLES_OF_8, 8),
        )
    batch, head, first_owner = locate(queries, heads, BLOCK_M, INDEX)
    owners = first_owner + tl.arange(0, BLOCK_M)
    in_owners = owners < queries
    k_ptr, v_ptr = head_of(k_ptr, k_strides, batch, head // group), head_of(v_ptr, v_strides, batch, head // group)
    bounds_ptr += batch * mask_batch_stride + head * mask_head_stride
    if padding_ptr is not None:
        padding_ptr += batch * keys
    q = load_rows(head_of(q_ptr, q_strides, batch, head), q_strides[2], owners, in_owners, widths[0], BLOCK_K)

    acc = zeros_for(q.dtype, BLOCK_M, BLOCK_V)
    factor = tl.cast(scale, acc.dtype)
    largest, total = tl.full((BLOCK_M,), float("-inf"), acc.dtype), tl.zeros((BLOCK_M,), acc.dtype)
    for PARTIAL in tl.static_range(2):
        first, stop = span_of(bounds_ptr, first_owner, PARTIAL, OWNERS, BLOCK_N)
        for at in range(first, stop, BLOCK_N):
            rows, present, allowed = visit(lists, at, stop, owners, padding_ptr, PARTIAL, OWNERS, BLOCK_N)
            scores = row_products(q, load_rows(k_ptr, k_strides[2], rows, present, widths[0], BLOCK_K), PRECISION)
            if bias_ptr is not None:
                scores, allowed = apply_bias(
                    scores, allowed, head_of(bias_ptr, bias_strides, batch, head),
                    owners * bias_strides[2], rows * bias_strides[3], in_owners, factor,
                )  # fmt: skip
            scores = tl.where(allowed, scores, float("-inf"))
            # A NaN score drops out of the maximum, and still reaches the sums through its weight.
            raised = tl.maximum(largest, tl.max(scores, 1))
            origin = tl.where(raised == float("-inf"), 0, raised)
            weights, decay = weigh(scores - origin[:, None], factor, SCALED), weigh(largest - origin, factor, SCALED)
            largest, total = raised, total * decay + tl.sum(weights, 1)
            v = load_rows(v_ptr, v_strides[2], rows, present, widths[1], BLOCK_V)
            acc = product(weights, v, acc * decay[:, None], PRECISION)

    has_keys = total != 0
    reciprocal = tl.where(has_keys, divide(tl.full((BLOCK_M,), 1, acc.dtype), tl.where(has_keys, total, 1)), 0)
    places = (batch * heads + head) * queries + owners
    store_rows(out_ptr, places, in_owners, widths[1], tl.where(has_keys[:, None], acc * reciprocal[:, None], 0))
    tl.store(largest_ptr + places, tl.where(has_keys, largest, 0), in_owners)
    tl.store(reciprocal_ptr + places, reciprocal, in_owners)


@triton.jit(do_not_specialize=_COUNTS)
def attention_query_gradient_kernel(
    q_ptr, k_ptr, v_ptr, q_strides, k_strides, v_strides, widths, heads, group, queries, keys, scale: tl.float64,
    padding_ptr, bias_ptr, bias_strides, mask_batch_stride, mask_head_stride, bounds_ptr, lists,
    grad_ptr, grad_strides, largest_ptr, reciprocal_ptr, delta_ptr, out_ptr, dq_ptr,
    SCALED: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr, OWNERS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Also stores `delta`, the product of each row of the result with its gradient."""
    if MULTIPLES_OF_8 is not None:
        widths, q_strides = (
            assume_multiples_of_8(widths, MULTIPLES_OF_8, 0),
            assume_multiples_of_8(q_strides, MULTIPLES_OF_8, 2),
        )
        k_strides, v_strides = (
            assume_multiples_of_8(k_strides, MULTIPLES_OF_8, 5),
            assume_multiples_of_8(v_strides, MULTIPLES_OF_8, 8),
        )
        grad_strides = assume_multiples_of_8(grad_strides, MULTIPLES_OF_8, 11)
    batch, head, first_owner = locate(queries, heads, BLOCK_M, INDEX)
    owners = first_owner + tl.arange(0, BLOCK_M)
    in_owners = owners < queries
    places = (batch * heads + head) * queries + owners
    k_ptr, v_ptr = head_of(k_ptr, k_strides, batch, head // group), head_of(v_ptr, v_strides, batch, head // group)
    bounds_ptr += batch * mask_batch_stride + head * mask_head_stride
    if padding_ptr is not None:
        padding_ptr += batch * keys
    q = load_rows(head_of(q_ptr, q_strides, batch, head), q_strides[2], owners, in_owners, widths[0], BLOCK_K)
    grad_ptr = head_of(grad_ptr, grad_strides, batch, head)
    grad = load_rows(grad_ptr, grad_strides[2], owners, in_owners, widths[1], BLOCK_V)
    delta = tl.sum(widen(grad) * widen(load_rows(out_ptr, widths[1], places, in_owners, widths[1], BLOCK_V)), 1)
    largest = tl.load(largest_ptr + places, in_owners, other=0)
    reciprocal = tl.load(reciprocal_ptr + places, in_owners, other=0)

    dq, excess = zeros_for(q.dtype, BLOCK_M, BLOCK_K), tl.zeros_like(delta)
    # In 16 bits the weights' own rounding is as large, and a GPU has no registers to spare.
    CORRECTS: tl.constexpr = q.dtype == tl.float32
    mean_key = tl.zeros_like(dq)
    factor = tl.cast(scale, dq.dtype)
    for PARTIAL in tl.static_range(2):
        first, stop = span_of(bounds_ptr, first_owner, PARTIAL, OWNERS, BLOCK_N)
        for at in range(first, stop, BLOCK_N):
            rows, present, allowed = visit(lists, at, stop, owners, padding_ptr, PARTIAL, OWNERS, BLOCK_N)
            k = load_rows(k_ptr, k_strides[2], rows, present, widths[0], BLOCK_K)
            scores = row_products(q, k, PRECISION)
            if bias_ptr is not None:
                scores, allowed = apply_bias(
                    scores, allowed, head_of(bias_ptr, bias_strides, batch, head),
                    owners * bias_strides[2], rows * bias_strides[3], in_owners, factor,
                )  # fmt: skip
            v = load_rows(v_ptr, v_strides[2], rows, present, widths[1], BLOCK_V)
            weights, score_grads = score_gradients(
                scores, allowed, row_products(grad, v, PRECISION),
                largest[:, None], reciprocal[:, None], delta[:, None], factor, SCALED,
            )  # fmt: skip
            if PARTIAL or bias_ptr is not None:
                k = finite(k)
            dq = product(score_grads, k, dq, PRECISION)
            if CORRECTS:
                excess += tl.sum(score_grads, 1)
                mean_key = product(weights, k, mean_key, PRECISION)
    if CORRECTS:
        # A row's score gradients should add up to zero. What they do add up to is the rounding in `delta`.
        delta, dq = delta + excess, dq - excess[:, None] * mean_key
    tl.store(delta_ptr + places, delta, in_owners)
    store_rows(dq_ptr, places, in_owners, widths[0], dq * factor)


@triton.jit(do_not_specialize=_COUNTS)
def attention_key_gradient_kernel(
    q_ptr, k_ptr, v_ptr, q_strides, k_strides, v_strides, widths, heads, group, queries, keys, scale: tl.float64,
    padding_ptr, bias_ptr, bias_strides, mask_batch_stride, mask_head_stride, bounds_ptr, lists,
    grad_ptr, grad_strides, largest_ptr, reciprocal_ptr, delta_ptr, dk_ptr, dv_ptr,
    SCALED: tl.constexpr, MULTIPLES_OF_8: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr, OWNERS: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """The gradients of keys and values, summed over the query heads that share them. Scores are transposed here."""
    if MULTIPLES_OF_8 is not None:
        widths, q_strides = (
            assume_multiples_of_8(widths, MULTIPLES_OF_8, 0),
            assume_multiples_of_8(q_strides, MULTIPLES_OF_8, 2),
        )
        k_strides, v_strides = (
            assume_multiples_of_8(k_strides, MULTIPLES_OF_8, 5),
            assume_multiples_of_8(v_strides, MULTIPLES_OF_8, 8),
        )
        grad_strides = assume_multiples_of_8(grad_strides, MULTIPLES_OF_8, 11)
    batch, key_head, first_owner = locate(keys, heads // group, BLOCK_M, INDEX)
    owners = first_owner + tl.arange(0, BLOCK_M)
    in_owners = owners < keys
    k = load_rows(head_of(k_ptr, k_strides, batch, key_head), k_strides[2], owners, in_owners, widths[0], BLOCK_K)
    v = load_rows(head_of(v_ptr, v_strides, batch, key_head), v_strides[2], owners, in_owners, widths[1], BLOCK_V)

    dk, dv = zeros_for(k.dtype, BLOCK_M, BLOCK_K), zeros_for(k.dtype, BLOCK_M, BLOCK_V)
    factor = tl.cast(scale, dk.dtype)
    for member in range(group):
        head = key_head * group + member
        head_q_ptr, head_grad_ptr = head_of(q_ptr, q_strides, batch, head), head_of(grad_ptr, grad_strides, batch, head)
        head_bounds_ptr = bounds_ptr + batch * mask_batch_stride + head * mask_head_stride
        for PARTIAL in tl.static_range(2):
            first, stop = span_of(head_bounds_ptr, first_owner, PARTIAL, OWNERS, BLOCK_N)
            for at in range(first, stop, BLOCK_N):
                rows, present, allowed = visit(lists, at, stop, owners, None, PARTIAL, OWNERS, BLOCK_N)
                q = load_rows(head_q_ptr, q_strides[2], rows, present, widths[0], BLOCK_K)
                grad = load_rows(head_grad_ptr, grad_strides[2], rows, present, widths[1], BLOCK_V)
                scores = row_products(k, q, PRECISION)
                if bias_ptr is not None:
                    scores, allowed = apply_bias(
                        scores, allowed, head_of(bias_ptr, bias_strides, batch, head),
                        owners * bias_strides[3], rows * bias_strides[2], in_owners, factor,
                    )  # fmt: skip
                places = (batch * heads + head) * queries + rows
                weights, score_grads = score_gradients(
                    scores, allowed, row_products(v, grad, PRECISION),
                    tl.load(largest_ptr + places, present, other=0)[None, :],
                    tl.load(reciprocal_ptr + places, present, other=0)[None, :],
                    tl.load(delta_ptr + places, present, other=0)[None, :], factor, SCALED,
                )  # fmt: skip
                dv = product(weights, grad, dv, PRECISION)
                dk = product(score_grads, q, dk, PRECISION)

    if padding_ptr is not None:
        is_padding = tl.load(padding_ptr + batch * keys + owners, in_owners, other=1)[:, None] != 0
        dk, dv = tl.where(is_padding, 0, dk), tl.where(is_padding, 0, dv)
    results = (batch * (heads // group) + key_head) * keys + owners
    store_rows(dk_ptr, results, in_owners, widths[0], dk * factor)
    store_rows(dv_ptr, results, in_owners, widths[1], dv)
