"""What the forward and backward kernels do alike at each step of a sweep, which layout.py describes."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared.math import cdiv, round_to_tf32, widen


class Heads(NamedTuple):
    """(batch, heads, length, width), with contiguous rows. The strides and the width are multiples of `alignment`."""

    ptr: Any
    batch_stride: int
    head_stride: int
    row_stride: int
    alignment: tl.constexpr


class Bias(NamedTuple):
    """`attn_mask`, whose bytes are flags and whose floats are added to the scores."""

    ptr: Any
    batch_stride: int
    head_stride: int
    owner_stride: int
    visit_stride: int


class Statistics(NamedTuple):
    """Of each query: its largest score, the reciprocal of its weights' sum, and `dot(result, gradient)`."""

    largest: Any
    reciprocal: Any
    delta: Any = None


class Matrix(NamedTuple):
    ptr: tl.tensor
    row_stride: tl.tensor
    width: tl.tensor


@triton.jit
def locate(length, heads, BLOCK: tl.constexpr, INDEX: tl.constexpr):
    """This program's batch, head and first owner. Late tiles go first, since a causal mask gives them the most work."""
    program, tiles = tl.program_id(0).to(INDEX), cdiv(length, BLOCK)
    return program // tiles // heads, program // tiles % heads, (tiles - 1 - program % tiles) * BLOCK


@triton.jit
def head_of(x, batch, head, width):
    batch_stride, head_stride, row_stride = x.batch_stride, x.head_stride, x.row_stride
    if x.alignment == 8:
        # Triton notices only multiples of 16, but 8 is enough for wide loads.
        batch_stride, head_stride = batch_stride // 8 * 8, head_stride // 8 * 8
        row_stride, width = row_stride // 8 * 8, width // 8 * 8
    return Matrix(x.ptr + batch * batch_stride + head * head_stride, row_stride, width)


@triton.jit
def load_rows(matrix, rows, present, BLOCK: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    mask = present[:, None] & (offs < matrix.width)[None, :]
    return tl.load(matrix.ptr + rows[:, None] * matrix.row_stride + offs[None, :], mask, other=0)


@triton.jit
def store_rows(ptr, rows, present, width, values):
    offs = tl.arange(0, values.shape[1])
    tl.store(ptr + rows[:, None] * width + offs[None, :], values, present[:, None] & (offs < width)[None, :])


@triton.jit
def product(a, b, acc, PRECISION: tl.constexpr):
    a = a.to(b.dtype)
    if PRECISION == "tf32":
        a, b = round_to_tf32(a), round_to_tf32(b)
    return tl.dot(a, b, acc, input_precision=PRECISION, out_dtype=acc.dtype)


@triton.jit
def row_products(a, b, PRECISION: tl.constexpr):
    return product(a, tl.trans(b), widen(tl.zeros((a.shape[0], b.shape[0]), b.dtype)), PRECISION)


@triton.jit
def span_of(bounds_ptr, first_owner, PARTIAL: tl.constexpr, OWNERS: tl.constexpr, STEP: tl.constexpr):
    """The whole steps of full visits, which need no mask, or if PARTIAL, the rest of the tile's list."""
    bounds_ptr += first_owner // OWNERS * 3
    first = tl.load(bounds_ptr)
    stop = first + (tl.load(bounds_ptr + 1) - first) // STEP * STEP
    if PARTIAL:
        first, stop = stop, tl.load(bounds_ptr + 2)
    return first, stop


@triton.jit
def visit(sweep, at, stop, owners, padding_ptr, PARTIAL: tl.constexpr, OWNERS: tl.constexpr, STEP: tl.constexpr):
    """A step's rows, which of them are to be read, and the pairs of an owner and a row that the mask allows."""
    places = at + tl.arange(0, STEP)
    if PARTIAL:
        present = places < stop
    else:
        present = tl.full((STEP,), 1, tl.int1)
    rows = tl.load(sweep.visited + places, present, other=0).to(owners.dtype)
    if padding_ptr is not None:
        present &= tl.load(padding_ptr + rows, present, other=1) == 0
    if PARTIAL:
        place = (owners % OWNERS).to(tl.int32)
        words = tl.load(sweep.low + places, present, other=0)[None, :]
        if OWNERS > 32:
            words = tl.where(place[:, None] < 32, words, tl.load(sweep.high + places, present, other=0)[None, :])
        allowed = ((words >> (place & 31)[:, None]) & 1) != 0
    else:
        allowed = tl.broadcast_to(present[None, :], (owners.shape[0], STEP))
    return rows, present, allowed


@triton.jit
def apply_bias(scores, allowed, bias, batch, head, owners, rows, in_owners, scale):
    """Scaled scores come back only if the bias is additive: see `weigh`."""
    if bias is not None:
        allowed &= in_owners[:, None]
        head_ptr = bias.ptr + batch * bias.batch_stride + head * bias.head_stride
        pointers = head_ptr + (owners * bias.owner_stride)[:, None] + (rows * bias.visit_stride)[None, :]
        terms = tl.load(pointers, allowed, other=0)
        if terms.dtype == tl.uint8:
            allowed = terms != 0
        else:
            terms = terms.to(scores.dtype)
            scores = scores * scale + terms
            allowed &= terms != float("-inf")
    return scores, allowed


@triton.jit
def weigh(shortfall, scale, SCALED: tl.constexpr):
    """Scaling after the largest score is subtracted keeps that score's weight exactly 1, however large it is."""
    if not SCALED:
        shortfall *= scale
    return tl.exp(shortfall)


@triton.jit
def score_gradients(scores, allowed, weight_grads, largest, reciprocal, delta, scale, SCALED: tl.constexpr):
    """The softmax weights, and the gradients of the scaled scores."""
    weights = tl.where(allowed, weigh(scores - largest, scale, SCALED) * reciprocal, 0)
    return weights, tl.where(allowed, weights * (weight_grads - delta), 0)


@triton.jit
def finite(x):
    """For a key that multiplies the zeros of hidden pairs. A query that sees it gets NaN from its score anyway."""
    return tl.where(tl.abs(x) < float("inf"), x, tl.zeros_like(x))
