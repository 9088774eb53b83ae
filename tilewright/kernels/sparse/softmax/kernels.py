"""Softmax over the entries of each CSR row, and its gradient. `sparse_matmul.formulas` explains the pieces.

A run of entries has a summary of two numbers. Forward, they are its maximum and its sum of exp(x - maximum). Backward,
which is when there is a `grad_ptr`, x is the softmax and only the second counts: the sum of x * grad.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared.math import divide, finite_shift, widen
from tilewright.kernels.sparse.matmul.formulas import find_piece, row_bounds, rows_before, split_row

_COUNTS = ["row_count", "nnz"]


@triton.jit
def _empty_summary(x_ptr):
    zero = widen(tl.zeros([1], x_ptr.dtype.element_ty))
    return zero - float("inf"), zero


@triton.jit
def _merge(summary, peaks, totals):
    """Add a tile of summaries. A NaN shows in the sum."""
    peak = tl.maximum(summary[0], tl.max(peaks, 0, keep_dims=True))
    shift = finite_shift(peak)
    return peak, summary[1] * tl.exp(summary[0] - shift) + tl.sum(totals * tl.exp(peaks - shift), 0, keep_dims=True)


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
        total *= tl.exp(summary[0] - shift)
    for entry in range(start, stop, BLOCK):
        offs = entry + tl.arange(0, BLOCK).to(tl.int64)
        if grad_ptr is None:
            terms += tl.exp(widen(tl.load(x_ptr + offs, offs < stop, float("-inf"))) - shift)
        else:
            terms += widen(tl.load(x_ptr + offs, offs < stop, 0)) * widen(tl.load(grad_ptr + offs, offs < stop, 0))
    return peak, total + tl.sum(terms, 0, keep_dims=True)


@triton.jit
def _write_entries(summary, x_ptr, grad_ptr, out_ptr, start, stop, BLOCK: tl.constexpr):
    for entry in range(start, stop, BLOCK):
        offs = entry + tl.arange(0, BLOCK).to(tl.int64)
        if grad_ptr is None:
            x = widen(tl.load(x_ptr + offs, offs < stop, float("-inf")))
            out = divide(tl.exp(x - summary[0]), tl.broadcast_to(summary[1], [BLOCK]))
        else:
            x = widen(tl.load(x_ptr + offs, offs < stop, 0))
            out = x * (widen(tl.load(grad_ptr + offs, offs < stop, 0)) - summary[1])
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
    rows, share = (crow_ptr, row_count, nnz), tl.program_id(0).to(tl.int64)
    first = rows_before(rows, share * SHARE)
    tl.store(firsts_ptr + share, first)
    is_piece, _, entry = find_piece(rows, first, share, SHARE)
    if is_piece:
        peak, total = _add_entries(_empty_summary(x_ptr), x_ptr, grad_ptr, entry, entry + SHARE, BLOCK)
        tl.store(pieces_ptr + 2 * share + tl.arange(0, 2), tl.where(tl.arange(0, 2) == 0, peak, total))


@triton.jit(do_not_specialize=_COUNTS)
def normalize_rows(
    crow_ptr,
    x_ptr,
    grad_ptr,
    firsts_ptr,
    row_count,
    nnz,
    pieces_ptr,
    wholes_ptr,
    out_ptr,
    SHARE: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write all entries but those of pieces. Each piece is left the summary of its whole row."""
    rows, share = (crow_ptr, row_count, nnz), tl.program_id(0).to(tl.int64)
    for row in range(tl.load(firsts_ptr + share), tl.load(firsts_ptr + share + 1)):
        start, stop = row_bounds(rows, row)
        if stop - start <= (BLOCK if grad_ptr is None else 0):
            if start < stop:
                _softmax_of_short_row(x_ptr, out_ptr, start, stop, BLOCK)
        else:
            first, last, head_stop, tail_start = split_row(row, start, stop, SHARE)
            head_stop = tl.where(first < last, head_stop, stop)
            summary = _add_entries(_empty_summary(x_ptr), x_ptr, grad_ptr, start, head_stop, BLOCK)
            if first < last:
                for piece in range(first, last, BLOCK):
                    pieces = piece + tl.arange(0, BLOCK).to(tl.int64)
                    totals = tl.load(pieces_ptr + 2 * pieces + 1, pieces < last, 0)
                    if grad_ptr is None:
                        summary = _merge(
                            summary, tl.load(pieces_ptr + 2 * pieces, pieces < last, float("-inf")), totals
                        )
                    else:
                        summary = summary[0], summary[1] + tl.sum(totals, 0, keep_dims=True)
                summary = _add_entries(summary, x_ptr, grad_ptr, tail_start, stop, BLOCK)
                for slot in range(2 * first, 2 * last, BLOCK):
                    slots = slot + tl.arange(0, BLOCK).to(tl.int64)
                    tl.store(wholes_ptr + slots, tl.where(slots & 1 == 0, summary[0], summary[1]), slots < 2 * last)
                _write_entries(summary, x_ptr, grad_ptr, out_ptr, tail_start, stop, BLOCK)
            _write_entries(summary, x_ptr, grad_ptr, out_ptr, start, head_stop, BLOCK)


@triton.jit(do_not_specialize=_COUNTS)
def normalize_pieces(
    crow_ptr, x_ptr, grad_ptr, firsts_ptr, row_count, nnz, wholes_ptr, out_ptr, SHARE: tl.constexpr, BLOCK: tl.constexpr
):
    share = tl.program_id(0).to(tl.int64)
    is_piece, _, entry = find_piece((crow_ptr, row_count, nnz), tl.load(firsts_ptr + share), share, SHARE)
    if is_piece:
        slot = wholes_ptr + 2 * share + tl.arange(0, 1)
        _write_entries((tl.load(slot), tl.load(slot + 1)), x_ptr, grad_ptr, out_ptr, entry, entry + SHARE, BLOCK)
