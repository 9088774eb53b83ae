"""Inspect a sparse matrix's indices in one pass. Each program reports three counts, which `Faults` describes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.tiling.sizes import cdiv
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

_BLOCK = 1024


@triton.jit
def _report(counts_ptr, bad_rows, bad_columns, disorder):
    counts_ptr += tl.program_id(0).to(tl.int64) * 3
    tl.store(counts_ptr, tl.sum(bad_rows.to(tl.int32)))
    tl.store(counts_ptr + 1, tl.sum(bad_columns.to(tl.int32)))
    tl.store(counts_ptr + 2, tl.sum(disorder))


@triton.jit(do_not_specialize=["row_count", "width", "nnz"])
def inspect_csr(rows_ptr, col_ptr, counts_ptr, row_count, width, nnz, BLOCK: tl.constexpr):
    """Columns are in order if they fail to rise only where a row starts. So count both, and take the difference."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    offs = first + tl.arange(0, BLOCK)
    col = tl.load(col_ptr + offs, offs < nnz, 0)
    falls = (offs < nnz - 1) & (tl.load(col_ptr + offs + 1, offs < nnz - 1, 0) <= col)
    _report(counts_ptr, tl.zeros([1], tl.int32), (offs < nnz) & ((col < 0) | (col >= width)), falls.to(tl.int32))
    if first <= row_count:
        start = tl.load(rows_ptr + offs, offs <= row_count, 0)
        stop = tl.load(rows_ptr + offs + 1, offs < row_count, 0)
        bad = ((offs < row_count) & (stop < start)) | ((offs == 0) & (start != 0))
        bad |= (offs == row_count) & (start != nnz)
        follows = (start > 0) & (start < stop) & (start < nnz)
        excused = follows & (tl.load(col_ptr + start, follows, 0) <= tl.load(col_ptr + start - 1, follows, 0))
        _report(counts_ptr + tl.num_programs(0).to(tl.int64) * 3, bad, tl.zeros([1], tl.int32), -excused.to(tl.int32))


@triton.jit(do_not_specialize=["row_count", "width", "nnz"])
def inspect_coo(rows_ptr, col_ptr, counts_ptr, row_count, width, nnz, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    present, is_followed = offs < nnz, offs < nnz - 1
    row, next_row = tl.load(rows_ptr + offs, present, 0), tl.load(rows_ptr + offs + 1, is_followed, 0)
    col, next_col = tl.load(col_ptr + offs, present, 0), tl.load(col_ptr + offs + 1, is_followed, 0)
    falls = is_followed & ((next_row < row) | ((next_row == row) & (next_col <= col)))
    bad_rows, bad_columns = (row < 0) | (row >= row_count), (col < 0) | (col >= width)
    _report(counts_ptr, present & bad_rows, present & bad_columns, falls.to(tl.int32))


class Faults(NamedTuple):
    """How many row indices or offsets are wrong, columns are out of range, and entries are out of order or repeated."""

    rows: int
    columns: int
    disorder: int


@planned
def _count_faults(plan: Plan, rows: Spec, col: Spec, row_count: int, width: int, compressed: bool) -> Spec:
    programs = cdiv(max(len(col), row_count + 1 if compressed else 1), _BLOCK)
    counts = plan.zeros((2 * programs if compressed else programs, 3), torch.int64)
    sizes = {"row_count": row_count, "width": width, "nnz": len(col), "BLOCK": _BLOCK}
    kernel = inspect_csr if compressed else inspect_coo
    plan.launch(kernel, (programs,), rows_ptr=rows, col_ptr=col, counts_ptr=counts, **sizes)
    return counts


def inspect_indices(rows: torch.Tensor, col: torch.Tensor, row_count: int, width: int, *, compressed: bool) -> Faults:
    """`rows` holds CSR offsets if `compressed`, and otherwise the row of each entry. This waits for the device."""
    return Faults(*_count_faults(rows, col, row_count, width, compressed).sum(0).tolist())
