"""Softmax over the entries of each CSR row, and its gradient. merge_path.py explains the pieces.

The kernels compute the gradient if there is a `grad_ptr`, and then x is the softmax.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared.math import divide, finite_shift, widen
from tilewright.kernels.shared.merge_path import Rows, find_piece, row_bounds, rows_before, split_row
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

_COUNTS = ["row_count", "nnz"]


class Summary(NamedTuple):
    """Of a run of entries: its maximum, and its sum of exp(x - maximum). The gradient needs only a sum of x * grad."""

    peak: tl.tensor
    total: tl.tensor


@triton.jit
def _empty_summary(x_ptr):
    zero = widen(tl.zeros([1], x_ptr.dtype.element_ty))
    return Summary(zero - float("inf"), zero)


@triton.jit
def _merge(summary, peaks, totals):
    """Add a tile of summaries. A NaN shows in the sum."""
    peak = tl.maximum(summary.peak, tl.max(peaks, 0, keep_dims=True))
    shift = finite_shift(peak)
    added = tl.sum(totals * tl.exp(peaks - shift), 0, keep_dims=True)
    return Summary(peak, summary.total * tl.exp(summary.peak - shift) + added)


@triton.jit
def _add_entries(summary, x_ptr, grad_ptr, start, stop, BLOCK: tl.constexpr):
    peak, total = summary
    terms = tl.zeros([BLOCK], total.dtype)
    if grad_ptr is None:
        peaks = terms - float("inf")
        for entry in range(start, stop, BLOCK):
            offs = entry + tl.arange(0, BLOCK).to(tl.int64)
            peaks = tl.maximum(peaks, widen(tl.load(x_ptr + offs, offs < stop, float("-inf"))))
        peak = tl.maximum(peak, tl.max(peaks, 0, keep_dims=True))
        shift = finite_shift(peak)
        total *= tl.exp(summary.peak - shift)
    for entry in range(start, stop, BLOCK):
        offs = entry + tl.arange(0, BLOCK).to(tl.int64)
        if grad_ptr is None:
            terms += tl.exp(widen(tl.load(x_ptr + offs, offs < stop, float("-inf"))) - shift)
        else:
            terms += widen(tl.load(x_ptr + offs, offs < stop, 0)) * widen(tl.load(grad_ptr + offs, offs < stop, 0))
    return Summary(peak, total + tl.sum(terms, 0, keep_dims=True))


@triton.jit
def _write_entries(summary, x_ptr, grad_ptr, out_ptr, start, stop, BLOCK: tl.constexpr):
    for entry in range(start, stop, BLOCK):
        offs = entry + tl.arange(0, BLOCK).to(tl.int64)
        if grad_ptr is None:
            x = widen(tl.load(x_ptr + offs, offs < stop, float("-inf")))
            out = divide(tl.exp(x - summary.peak), tl.broadcast_to(summary.total, [BLOCK]))
        else:
            x = widen(tl.load(x_ptr + offs, offs < stop, 0))
            out = x * (widen(tl.load(grad_ptr + offs, offs < stop, 0)) - summary.total)
        tl.store(out_ptr + offs, out, offs < stop)


@triton.jit
def _softmax_of_short_row(x_ptr, out_ptr, start, stop, BLOCK: tl.constexpr):
    offs = start + tl.arange(0, BLOCK)
    x = widen(tl.load(x_ptr + offs, offs < stop, float("-inf")))
    weights = tl.exp(x - tl.max(x))
    tl.store(out_ptr + offs, divide(weights, tl.full([BLOCK], tl.sum(weights), x.dtype)), offs < stop)


@triton.jit(do_not_specialize=_COUNTS)
def summarize_pieces(
    crow_ptr, x_ptr, grad_ptr, firsts_ptr, row_count, nnz, pieces_ptr, SHARE: tl.constexpr, BLOCK: tl.constexpr
):
    """Also finds the first row that each share owns. One more share ends the rows."""
    rows, share = Rows(crow_ptr, row_count + 1, row_count, nnz), tl.program_id(0).to(tl.int64)
    first = rows_before(rows, share * SHARE)
    tl.store(firsts_ptr + share, first)
    is_piece, _, entry = find_piece(rows, first, share, SHARE)
    if is_piece:
        peak, total = _add_entries(_empty_summary(x_ptr), x_ptr, grad_ptr, entry, entry + SHARE, BLOCK)
        tl.store(pieces_ptr + 2 * share + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, peak, total))


@triton.jit(do_not_specialize=_COUNTS)
def normalize_rows(
    crow_ptr, x_ptr, grad_ptr, firsts_ptr, row_count, nnz, pieces_ptr, wholes_ptr, out_ptr,
    SHARE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write all entries but those of pieces. Each piece is left the summary of its whole row."""
    rows, share = Rows(crow_ptr, row_count + 1, row_count, nnz), tl.program_id(0).to(tl.int64)
    for row in range(tl.load(firsts_ptr + share), tl.load(firsts_ptr + share + 1)):
        start, stop = row_bounds(rows, row)
        if stop - start <= (BLOCK if grad_ptr is None else 0):
            if start < stop:
                _softmax_of_short_row(x_ptr, out_ptr, start, stop, BLOCK)
        else:
            first, last, head_stop, tail_start = split_row(row, start, stop, SHARE)
            summary = _add_entries(_empty_summary(x_ptr), x_ptr, grad_ptr, start, head_stop, BLOCK)
            if first < last:
                for piece in range(first, last, BLOCK):
                    pieces = piece + tl.arange(0, BLOCK).to(tl.int64)
                    totals = tl.load(pieces_ptr + 2 * pieces + 1, pieces < last, 0)
                    if grad_ptr is None:
                        peaks = tl.load(pieces_ptr + 2 * pieces, pieces < last, float("-inf"))
                        summary = _merge(summary, peaks, totals)
                    else:
                        summary = Summary(summary.peak, summary.total + tl.sum(totals, 0, keep_dims=True))
                summary = _add_entries(summary, x_ptr, grad_ptr, tail_start, stop, BLOCK)
                for slot in range(2 * first, 2 * last, BLOCK):
                    slots = slot + tl.arange(0, BLOCK).to(tl.int64)
                    pairs = tl.where(slots & 1 == 0, summary.peak, summary.total)
                    tl.store(wholes_ptr + slots, pairs, slots < 2 * last)
                _write_entries(summary, x_ptr, grad_ptr, out_ptr, tail_start, stop, BLOCK)
            _write_entries(summary, x_ptr, grad_ptr, out_ptr, start, head_stop, BLOCK)


@triton.jit(do_not_specialize=_COUNTS)
def normalize_pieces(
    crow_ptr, x_ptr, grad_ptr, firsts_ptr, row_count, nnz, wholes_ptr, out_ptr, SHARE: tl.constexpr, BLOCK: tl.constexpr
):
    rows, share = Rows(crow_ptr, row_count + 1, row_count, nnz), tl.program_id(0).to(tl.int64)
    is_piece, _, entry = find_piece(rows, tl.load(firsts_ptr + share), share, SHARE)
    if is_piece:
        slot = wholes_ptr + 2 * share + tl.arange(0, 1)
        whole = Summary(tl.load(slot), tl.load(slot + 1))
        _write_entries(whole, x_ptr, grad_ptr, out_ptr, entry, entry + SHARE, BLOCK)


class SparseSoftmaxTile(NamedTuple):
    """A program takes `share` rows and entries, and `entries` of a row at a time."""

    entries: int
    share: int
    warps: int = 1


@TileChoice
def sparse_softmax_tile(target: Target) -> SparseSoftmaxTile:
    return SparseSoftmaxTile(32, share=512) if target.is_cpu else SparseSoftmaxTile(target.warp_size, share=128)


@planned
def softmax(plan: Plan, crow: Spec, x: Spec, grad: Spec | None = None) -> Iterator[Spec]:
    """With `grad`, the gradient of the softmax whose result was `x`."""
    yield (out := plan.empty(x.shape, x.dtype))
    row_count, nnz = len(crow) - 1, len(x)
    if not (nnz and row_count):
        return
    tile = sparse_softmax_tile(plan.target)
    shares = cdiv(row_count + nnz, tile.share)
    pieces, wholes = (plan.empty((shares, 2), accumulator_dtype(x.dtype)) for _ in range(2))
    common = {
        "crow_ptr": crow,
        "x_ptr": plan.contiguous(x),
        "grad_ptr": None if grad is None else plan.contiguous(grad),
        "firsts_ptr": plan.empty((shares + 1,), torch.int64),
        "row_count": row_count,
        "nnz": nnz,
        "SHARE": tile.share,
        "BLOCK": tile.entries,
        "num_warps": tile.warps,
    }
    plan.launch(summarize_pieces, (shares + 1,), pieces_ptr=pieces, **common)
    plan.launch(normalize_rows, (shares,), pieces_ptr=pieces, wholes_ptr=wholes, out_ptr=out, **common)
    if nnz >= tile.share:
        plan.launch(normalize_pieces, (shares,), wholes_ptr=wholes, out_ptr=out, **common)
