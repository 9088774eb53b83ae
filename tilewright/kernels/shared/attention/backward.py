"""Attention's gradients. They compute the weights again, and each sum has one owner, so nothing is added atomically."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared.attention.formulas import (
    Matrix,
    add_to_rows,
    apply_bias,
    cap,
    finite,
    head_of,
    kept_pairs,
    load_rows,
    load_visited,
    new_product,
    owners_of,
    pair_pointers,
    pairs_to_touch,
    product,
    store_rows,
    through_cap,
    weigh,
)
from tilewright.kernels.shared.attention.forward import COUNTS
from tilewright.kernels.shared.dot import zeros_for
from tilewright.kernels.shared.math import cdiv, widen


class Axes(NamedTuple):
    """A number for each axis along which tiles of queries lie. The `member`s of a key head are its query heads."""

    batch: int
    key_head: int
    member: int
    tile: int


class Sums(NamedTuple):
    """A gradient that tiles of queries add to, as `Heads` or a `Bias`. Programs that would meet in it have copies."""

    first_copy: Any
    copy_strides: Axes


@triton.jit
def _own_copy(sums, part):
    offset = part.batch * sums.copy_strides.batch + part.key_head * sums.copy_strides.key_head
    return offset + part.member * sums.copy_strides.member + part.tile * sums.copy_strides.tile


@triton.jit
def _add_to_head(sums, part, batch, head, rows, present, values):
    matrix = head_of(sums.first_copy, batch, head)
    own = Matrix(matrix.ptr + _own_copy(sums, part), matrix.row_stride, matrix.width, batch, head)
    add_to_rows(own, rows, present, values)


@triton.jit
def _add_to_bias(sums, part, owners, rows, present, allowed, grads, SUMS_QUERIES: tl.constexpr, GATHERS: tl.constexpr):
    bias = sums.first_copy
    if SUMS_QUERIES:
        pointers = bias.ptr + owners.batch * bias.batch_stride + owners.head * bias.head_stride + rows
        mask, grads = present, tl.sum(tl.where(owners.present[:, None], grads, 0), 0)
    else:
        pointers, mask = pair_pointers(bias, owners, rows), pairs_to_touch(owners, present, allowed, GATHERS)
    pointers += _own_copy(sums, part)
    tl.store(pointers, tl.load(pointers, mask, other=0) + grads, mask)


@triton.jit(do_not_specialize=(*COUNTS, "samples", "parts"))
def attention_query_gradient_kernel(
    q_heads, k_heads, v_heads, k_described, v_described, out_heads, grad_heads, statistics, bias, dropout, sweep,
    dq_heads, dk_sums, dv_sums, bias_sums, parts,
    samples, heads, group, queries, keys, scale: tl.float64, softcap: tl.float64, gain: tl.float64,
    SPAN: tl.constexpr, VISIT: tl.constexpr, GATHERS: tl.constexpr, ALWAYS_BIASED: tl.constexpr, UNIT: tl.constexpr,
    CAPS: tl.constexpr, SCALED: tl.constexpr, CORRECTS: tl.constexpr, SUMS_QUERIES: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, STEPS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """Stores the queries' gradient and `statistics.delta`, and adds to the sums that it is given.

    Each axis is dealt out among so many `parts`. A program takes one part of each: without sums, one tile.
    """
    queries, keys = queries // UNIT * UNIT, keys // UNIT * UNIT
    program, tiles = tl.program_id(0).to(INDEX), cdiv(queries, BLOCK_M)
    heads_part = program // parts.tile // parts.member
    part = Axes(
        heads_part // parts.key_head, heads_part % parts.key_head, program // parts.tile % parts.member,
        program % parts.tile,
    )  # fmt: skip
    TAKES_TURNS: tl.constexpr = dk_sums is not None or bias_sums is not None
    turns = Axes(
        cdiv(samples - part.batch, parts.batch), cdiv(heads // group - part.key_head, parts.key_head),
        cdiv(group - part.member, parts.member), cdiv(tiles - part.tile, parts.tile),
    )  # fmt: skip
    for turn in range(turns.batch * turns.key_head * turns.member * turns.tile if TAKES_TURNS else 1):
        batch, key_head, member, tile = part
        if TAKES_TURNS:
            # This tile loads what the last one stored.
            tl.debug_barrier()
            heads_turn = turn // turns.tile // turns.member
            batch += heads_turn // turns.key_head * parts.batch
            key_head += heads_turn % turns.key_head * parts.key_head
            member += turn // turns.tile % turns.member * parts.member
            tile += turn % turns.tile * parts.tile
        head = key_head * group + member
        owners = owners_of(batch, head, tiles - 1 - tile, queries, BLOCK_M)
        places = (batch * heads + head) * queries + owners.rows
        k_head, v_head = head_of(k_heads, batch, key_head), head_of(v_heads, batch, key_head)
        q = load_rows(head_of(q_heads, batch, head), owners.rows, owners.present, BLOCK_K)
        grad = load_rows(head_of(grad_heads, batch, head), owners.rows, owners.present, BLOCK_V)
        out = load_rows(head_of(out_heads, batch, head), owners.rows, owners.present, BLOCK_V)
        delta = tl.sum(widen(grad) * widen(out), 1)
        largest = tl.load(statistics.largest + places, owners.present, other=0)
        reciprocal = tl.load(statistics.reciprocal + places, owners.present, other=0)

        dq, excess = zeros_for(q.dtype, BLOCK_M, BLOCK_K), tl.zeros_like(delta)
        mean_key = tl.zeros_like(dq)
        factor, limit, boost = tl.cast(scale, dq.dtype), tl.cast(softcap, dq.dtype), tl.cast(gain, dq.dtype)
        for PARTIAL in tl.static_range(2):
            steps, route = SPAN(sweep, owners, keys, PARTIAL, STEPS)
            for step in range(steps):
                first, rows, present, allowed = VISIT(sweep, route, step, owners, keys, PARTIAL, STEPS)
                k = load_visited(k_head, k_described, first, rows, present, BLOCK_K)
                v = load_visited(v_head, v_described, first, rows, present, BLOCK_V)
                capped = cap(new_product(q, k.T, PRECISION), factor, limit, CAPS, SCALED)
                scores, weight_grads = capped, new_product(grad, v.T, PRECISION)
                if bias is not None and (PARTIAL or ALWAYS_BIASED):
                    scores, allowed = apply_bias(scores, allowed, bias, owners, rows, present, GATHERS)
                weights = tl.where(allowed, weigh(scores - largest[:, None], factor, SCALED) * reciprocal[:, None], 0)
                kept_weights = weights
                if dropout is not None:
                    gains = tl.where(kept_pairs(dropout, places, rows, 0), boost, 0)
                    kept_weights, weight_grads = weights * gains, weight_grads * gains
                score_grads = tl.where(allowed, weights * (weight_grads - delta[:, None]), 0)
                product_grads = score_grads
                if CAPS:
                    product_grads = tl.where(allowed, through_cap(score_grads, capped, limit, CAPS), 0)
                if GATHERS and (PARTIAL or bias is not None):
                    k = finite(k)
                dq = product(product_grads, k, dq, PRECISION)
                if CORRECTS:
                    excess += tl.sum(score_grads, 1)
                    mean_key = product(through_cap(weights, capped, limit, CAPS), k, mean_key, PRECISION)
                if dk_sums is not None:
                    dk = new_product(product_grads.T, q, PRECISION) * factor
                    _add_to_head(dk_sums, part, batch, key_head, rows, present, dk)
                    dv = new_product(kept_weights.T, grad, PRECISION)
                    _add_to_head(dv_sums, part, batch, key_head, rows, present, dv)
                if bias_sums is not None:
                    _add_to_bias(bias_sums, part, owners, rows, present, allowed, score_grads, SUMS_QUERIES, GATHERS)
        if CORRECTS:
            # A row's score gradients should add up to zero. What they do add up to is the rounding in `delta`.
            delta, dq = delta + excess, dq - excess[:, None] * mean_key
        if dk_sums is None:
            tl.store(statistics.delta + places, delta, owners.present)
        store_rows(head_of(dq_heads, batch, head), owners.rows, owners.present, dq * factor)


@triton.jit(do_not_specialize=COUNTS)
def attention_key_gradient_kernel(
    q_heads, k_heads, v_heads, q_described, grad_described, grad_heads, statistics, bias, dropout, sweep,
    dk_heads, dv_heads, heads, group, queries, keys, scale: tl.float64, softcap: tl.float64, gain: tl.float64,
    SPAN: tl.constexpr, VISIT: tl.constexpr, GATHERS: tl.constexpr, ALWAYS_BIASED: tl.constexpr, UNIT: tl.constexpr,
    CAPS: tl.constexpr, SCALED: tl.constexpr, PRECISION: tl.constexpr, INDEX: tl.constexpr,
    BLOCK_M: tl.constexpr, STEPS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr,
):  # fmt: skip
    """The gradients of keys and values, summed over the query heads that share them. Scores are transposed here."""
    queries, keys = queries // UNIT * UNIT, keys // UNIT * UNIT
    program, tiles, key_heads = tl.program_id(0).to(INDEX), cdiv(keys, BLOCK_M), heads // group
    batch, key_head, tile = program // tiles // key_heads, program // tiles % key_heads, program % tiles
    own = owners_of(batch, key_head, tile, keys, BLOCK_M)
    k = load_rows(head_of(k_heads, batch, key_head), own.rows, own.present, BLOCK_K)
    v = load_rows(head_of(v_heads, batch, key_head), own.rows, own.present, BLOCK_V)

    dk, dv = zeros_for(k.dtype, BLOCK_M, BLOCK_K), zeros_for(k.dtype, BLOCK_M, BLOCK_V)
    factor, limit, boost = tl.cast(scale, dk.dtype), tl.cast(softcap, dk.dtype), tl.cast(gain, dk.dtype)
    for member in range(group):
        head = key_head * group + member
        owners = owners_of(batch, head, tile, keys, BLOCK_M)
        q_head, grad_head = head_of(q_heads, batch, head), head_of(grad_heads, batch, head)
        for PARTIAL in tl.static_range(2):
            steps, route = SPAN(sweep, owners, queries, PARTIAL, STEPS)
            for step in range(steps):
                first, rows, present, allowed = VISIT(sweep, route, step, owners, queries, PARTIAL, STEPS)
                q = load_visited(q_head, q_described, first, rows, present, BLOCK_K)
                grad = load_visited(grad_head, grad_described, first, rows, present, BLOCK_V)
                places = (batch * heads + head) * queries + rows
                largest = tl.load(statistics.largest + places, present, other=0)
                reciprocal = tl.load(statistics.reciprocal + places, present, other=0)
                delta = tl.load(statistics.delta + places, present, other=0)
                capped = cap(new_product(k, q.T, PRECISION), factor, limit, CAPS, SCALED)
                scores, weight_grads = capped, new_product(v, grad.T, PRECISION)
                if bias is not None and (PARTIAL or ALWAYS_BIASED):
                    scores, allowed = apply_bias(scores, allowed, bias, owners, rows, present, GATHERS)
                weights = tl.where(allowed, weigh(scores - largest[None, :], factor, SCALED) * reciprocal[None, :], 0)
                kept_weights = weights
                if dropout is not None:
                    gains = tl.where(kept_pairs(dropout, places, owners.rows, 1), boost, 0)
                    kept_weights, weight_grads = weights * gains, weight_grads * gains
                product_grads = through_cap(weights * (weight_grads - delta[None, :]), capped, limit, CAPS)
                dv = product(kept_weights, grad, dv, PRECISION)
                dk = product(tl.where(allowed, product_grads, 0), q, dk, PRECISION)

    store_rows(head_of(dk_heads, batch, key_head), own.rows, own.present, dk * factor)
    store_rows(head_of(dv_heads, batch, key_head), own.rows, own.present, dv)
