"""What attention's kernels do alike at each step."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.random import row_keys, stays

LOG2_E = tl.constexpr(1.4426950408889634)


class Heads(NamedTuple):
    """(batch, heads, length, width), with contiguous rows. The strides and the width are multiples of `alignment`."""

    ptr: Any
    batch_stride: int
    head_stride: int
    row_stride: int
    width: int
    alignment: tl.constexpr


class Bias(NamedTuple):
    """`attn_mask`, whose flags say which pairs take part, and whose floats are added to the scores."""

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


class Owners(NamedTuple):
    """A tile of one head's rows, and which of them exist."""

    batch: tl.tensor
    head: tl.tensor
    first: tl.tensor
    rows: tl.tensor
    present: tl.tensor


class Matrix(NamedTuple):
    ptr: tl.tensor
    row_stride: tl.tensor
    width: tl.tensor
    batch: tl.tensor
    head: tl.tensor


@triton.jit
def owners_of(batch, head, tile, length, BLOCK: tl.constexpr):
    rows = tile * BLOCK + tl.arange(0, BLOCK)
    return Owners(batch, head, tile * BLOCK, rows, rows < length)


@triton.jit
def head_of(x, batch, head):
    batch_stride, head_stride, row_stride, width = x.batch_stride, x.head_stride, x.row_stride, x.width
    if x.alignment == 8:
        # Triton notices only multiples of 16, but 8 is enough for wide loads.
        batch_stride, head_stride = batch_stride // 8 * 8, head_stride // 8 * 8
        row_stride, width = row_stride // 8 * 8, width // 8 * 8
    return Matrix(x.ptr + batch * batch_stride + head * head_stride, row_stride, width, batch, head)


@triton.jit
def _places(matrix, rows, present, BLOCK: tl.constexpr):
    offs = tl.arange(0, BLOCK)
    pointers = matrix.ptr + rows[:, None] * matrix.row_stride + offs[None, :]
    return pointers, present[:, None] & (offs < matrix.width)[None, :]


@triton.jit
def load_rows(matrix, rows, present, BLOCK: tl.constexpr):
    pointers, mask = _places(matrix, rows, present, BLOCK)
    return tl.load(pointers, mask, other=0)


@triton.jit
def load_visited(matrix, described, first, rows, present, BLOCK: tl.constexpr):
    """With a descriptor, the rows are those from `first` on."""
    if described is None:
        tile = load_rows(matrix, rows, present, BLOCK)
    else:
        corner = [matrix.batch.to(tl.int32), matrix.head.to(tl.int32), first.to(tl.int32), 0]
        tile = described.load(corner).reshape(rows.shape[0], BLOCK)
    return tile


@triton.jit
def store_rows(matrix, rows, present, values):
    pointers, mask = _places(matrix, rows, present, values.shape[1])
    tl.store(pointers, values, mask)


@triton.jit
def add_to_rows(matrix, rows, present, values):
    pointers, mask = _places(matrix, rows, present, values.shape[1])
    tl.store(pointers, tl.load(pointers, mask, other=0) + values, mask)


@triton.jit
def product(a, b, acc, PRECISION: tl.constexpr):
    a = a.to(b.dtype)
    if PRECISION == "tf32":
        a, b = math.round_to_tf32(a), math.round_to_tf32(b)
    return tl.dot(a, b, acc, input_precision=PRECISION, out_dtype=acc.dtype)


@triton.jit
def new_product(a, b, PRECISION: tl.constexpr):
    return product(a, b, math.widen(tl.zeros((a.shape[0], b.shape[1]), b.dtype)), PRECISION)


@triton.jit
def pair_pointers(bias, owners, rows):
    head_ptr = bias.ptr + owners.batch * bias.batch_stride + owners.head * bias.head_stride
    return head_ptr + (owners.rows * bias.owner_stride)[:, None] + (rows * bias.visit_stride)[None, :]


@triton.jit
def pairs_to_touch(owners, present, allowed, GATHERS: tl.constexpr):
    """Adjacent rows are quickest to read whole. Gathered ones are read one element at a time anyway."""
    if GATHERS:
        pairs = allowed & owners.present[:, None]
    else:
        pairs = owners.present[:, None] & present[None, :]
    return pairs


@triton.jit
def cap(products, scale, softcap, CAPS: tl.constexpr, SCALED: tl.constexpr):
    """The scores before any bias. They are scaled only if SCALED: see `weigh`."""
    if CAPS:
        products = softcap * math.tanh(products * (scale / softcap))
    elif SCALED:
        products *= scale
    return products


@triton.jit
def apply_bias(scores, allowed, bias, owners, rows, present, GATHERS: tl.constexpr):
    terms = tl.load(pair_pointers(bias, owners, rows), pairs_to_touch(owners, present, allowed, GATHERS), other=0)
    if terms.dtype.is_floating():
        terms = terms.to(scores.dtype)
        scores += terms
        allowed &= terms != float("-inf")
    else:
        allowed &= terms != 0
    return scores, allowed


@triton.jit
def weigh(shortfall, scale, SCALED: tl.constexpr):
    """Scaling after the largest score is subtracted keeps that score's weight exactly 1, however large it is."""
    rate = tl.full((), LOG2_E, shortfall.dtype)
    if not SCALED:
        rate *= scale
    return tl.exp2(shortfall * rate)


@triton.jit
def kept_pairs(dropout, places, keys, QUERY_AXIS: tl.constexpr):
    """`places` number the queries of all heads and samples."""
    start, flips = row_keys(dropout, places)
    start, flips = tl.expand_dims(start, 1 - QUERY_AXIS), tl.expand_dims(flips, 1 - QUERY_AXIS)
    return stays(dropout, start, flips, tl.expand_dims(keys, QUERY_AXIS))


@triton.jit
def through_cap(grads, capped, softcap, CAPS: tl.constexpr):
    if CAPS:
        share = capped * (1 / softcap)
        grads *= 1 - share * share
    return grads


@triton.jit
def finite(x):
    """For a key that multiplies the zeros of hidden pairs. A query that sees it gets NaN from its score anyway."""
    return tl.where(tl.abs(x) < float("inf"), x, tl.zeros_like(x))
