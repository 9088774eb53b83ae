"""The product of two CSR matrices, by Gustavson's method: a row of the result is summed in a dense row of scratch.

One launch counts each row's entries, and a second writes them, with their columns in order and with no sort. A short
row lists its columns, and each goes to the place that the count of smaller ones gives. A long row sets a bit for each
column, and a bit for each word of those, and then walks through the bits.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared.math import widen
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

# Programs take turns, with so many rows each.
_ROWS_IN_TURN = tl.constexpr(64)
_LONGEST_SHORT_ROW = tl.constexpr(256)
_RANKED_TOGETHER = tl.constexpr(32)
_WORD_BITS = 64


class Csr(NamedTuple):
    """Its indices are trusted."""

    crow: Any
    col: Any
    data: Any = None


class Scratch(NamedTuple):
    """Each program has a row of each, and leaves `sums` and the bits as zeros."""

    sums: Any
    seen: Any
    listed: Any
    bits: Any
    words: Any


@triton.jit
def _exchange(ptr, value):
    """Returns what was there. All of a GPU's threads read a scalar, and one writes it, so they must meet in between."""
    old = tl.load(ptr)
    _write(ptr, value)
    return old


@triton.jit
def _write(ptr, value):
    tl.debug_barrier()
    tl.store(ptr, value)
    tl.debug_barrier()


@triton.jit
def _bounds(matrix, row):
    return tl.load(matrix.crow + row).to(tl.int64), tl.load(matrix.crow + row + 1).to(tl.int64)


@triton.jit
def _set_bit(words_ptr, number):
    ptr = words_ptr + (number >> 6)
    _write(ptr, tl.load(ptr) | (tl.cast(1, tl.int64) << (number & 63)))


@triton.jit
def _lowest_bit(word):
    """Its number, read from the exponent of a float."""
    return (((word & -word).to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255) - 127).to(tl.int64)


@triton.jit(do_not_specialize=["rows", "width"])
def count_entries_kernel(a, b, counts_ptr, seen_ptr, rows, width):
    """`seen` holds, for each program and column, one more than the last row that had an entry there."""
    program = tl.program_id(0).to(tl.int64)
    seen_ptr += program * width
    for first in range(program * _ROWS_IN_TURN, rows, tl.num_programs(0) * _ROWS_IN_TURN):
        for row in range(first, tl.minimum(first + _ROWS_IN_TURN, rows)):
            count = tl.cast(0, tl.int64)
            start, stop = _bounds(a, row)
            for entry in range(start, stop):
                b_start, b_stop = _bounds(b, tl.load(a.col + entry))
                for other in range(b_start, b_stop):
                    count += (_exchange(seen_ptr + tl.load(b.col + other), row + 1) != row + 1).to(tl.int64)
            tl.store(counts_ptr + row, count)


@triton.jit
def _sum_row(a, b, row, own, IS_SHORT: tl.constexpr):
    count = tl.cast(0, tl.int64)
    start, stop = _bounds(a, row)
    for entry in range(start, stop):
        factor = widen(tl.load(a.data + entry))
        b_start, b_stop = _bounds(b, tl.load(a.col + entry))
        for other in range(b_start, b_stop):
            column = tl.load(b.col + other).to(tl.int64)
            _write(own.sums + column, tl.load(own.sums + column) + factor * widen(tl.load(b.data + other)))
            if IS_SHORT:
                _write(own.listed + count, column)
                count += (_exchange(own.seen + column, row + 1) != row + 1).to(tl.int64)
            else:
                _set_bit(own.bits, column)
                _set_bit(own.words, column >> 6)


@triton.jit
def _write_short_row(c, start, count, own):
    for first in range(0, count, _RANKED_TOGETHER):
        offs = first + tl.arange(0, _RANKED_TOGETHER)
        columns, ranks = tl.load(own.listed + offs, offs < count, 0), tl.zeros([_RANKED_TOGETHER], tl.int32)
        for other in range(count):
            ranks += (tl.load(own.listed + other) < columns).to(tl.int32)
        tl.store(c.col + start + ranks, columns, offs < count)
    tl.debug_barrier()
    for place in range(start, start + count):
        tl.store(c.data + place, _exchange(own.sums + tl.load(c.col + place), 0))


@triton.jit
def _write_long_row(c, place, stop, own):
    top = tl.cast(0, tl.int64)
    while place < stop:
        words = _exchange(own.words + top, 0)
        while words != 0:
            word = top * 64 + _lowest_bit(words)
            bits = _exchange(own.bits + word, 0)
            while bits != 0:
                column = word * 64 + _lowest_bit(bits)
                tl.store(c.col + place, column)
                tl.store(c.data + place, _exchange(own.sums + column, 0))
                place += 1
                bits &= bits - 1
            words &= words - 1
        top += 1


@triton.jit(do_not_specialize=["rows", "lengths"])
def sparse_product_kernel(a, b, c, scratch, lengths, rows):
    program = tl.program_id(0).to(tl.int64)
    own = Scratch(
        scratch.sums + program * lengths.sums,
        scratch.seen + program * lengths.seen,
        scratch.listed + program * lengths.listed,
        scratch.bits + program * lengths.bits,
        scratch.words + program * lengths.words,
    )
    for first in range(program * _ROWS_IN_TURN, rows, tl.num_programs(0) * _ROWS_IN_TURN):
        for row in range(first, tl.minimum(first + _ROWS_IN_TURN, rows)):
            start, stop = _bounds(c, row)
            if stop - start <= _LONGEST_SHORT_ROW:
                _sum_row(a, b, row, own, True)
                _write_short_row(c, start, (stop - start).to(tl.int32), own)
            else:
                _sum_row(a, b, row, own, False)
                _write_long_row(c, start, stop, own)


class Method(NamedTuple):
    uses_gustavson: bool


@TileChoice
def method(target: Target) -> Method:
    """A program does one thing at a time, which would leave a GPU idle."""
    return Method(target.is_cpu)


def _programs(target: Target, rows: int) -> int:
    return min(target.processors, cdiv(rows, _ROWS_IN_TURN.value))


def _holding(number: int) -> torch.dtype:
    return torch.int32 if number < 2**31 else torch.int64


@planned
def count_entries(plan: Plan, a: Csr, b: Csr, width: int) -> Spec:
    """Of each row of a @ b, which is `width` wide."""
    rows = len(a.crow) - 1
    counts, programs = plan.empty((rows,), torch.int64), _programs(plan.target, rows)
    seen = plan.zeros((programs, width), _holding(rows))
    plan.launch(
        count_entries_kernel,
        (programs,),
        a=a,
        b=b,
        counts_ptr=counts,
        seen_ptr=seen,
        rows=rows,
        width=width,
        num_warps=1,
    )
    return counts


@planned
def sparse_product(plan: Plan, a: Csr, b: Csr, crow: Spec, nnz: int, width: int) -> tuple[Spec, Spec]:
    """The columns and the values of a @ b, whose rows start at `crow`."""
    rows, dtype = len(crow) - 1, a.data.dtype
    c, programs = Csr(crow, plan.empty((nnz,), crow.dtype), plan.empty((nnz,), dtype)), _programs(plan.target, rows)
    bits = cdiv(width, _WORD_BITS)
    # With room to spare, so that no two programs write to one cache line.
    lengths = Scratch(*(each + 32 for each in (width, width, _LONGEST_SHORT_ROW.value, bits, cdiv(bits, _WORD_BITS))))
    dtypes = accumulator_dtype(dtype), _holding(rows), _holding(width), torch.int64, torch.int64
    scratch = Scratch(*(plan.zeros((programs, length), each) for length, each in zip(lengths, dtypes, strict=True)))
    plan.launch(
        sparse_product_kernel, (programs,), a=a, b=b, c=c, scratch=scratch, lengths=lengths, rows=rows, num_warps=1
    )
    return c.col, c.data
