"""Inspect a sparse matrix's indices in one pass. Each program reports three counts, which `Faults` describes."""

import triton
import triton.language as tl


@triton.jit
def _report(counts_ptr, bad_rows, bad_columns, disorder):
    counts_ptr += tl.program_id(0).to(tl.int64) * 3
    tl.store(counts_ptr, tl.sum(bad_rows.to(tl.int32)))
    tl.store(counts_ptr + 1, tl.sum(bad_columns.to(tl.int32)))
    tl.store(counts_ptr + 2, tl.sum(disorder))


@triton.jit(do_not_specialize=["row_count", "width", "nnz"])
def inspect_csr(crow_ptr, col_ptr, counts_ptr, row_count, width, nnz, BLOCK: tl.constexpr):
    """Columns are in order if they fail to rise only where a row starts. So count both, and take the difference."""
    first = tl.program_id(0).to(tl.int64) * BLOCK
    offs = first + tl.arange(0, BLOCK)
    col = tl.load(col_ptr + offs, offs < nnz, 0)
    falls = (offs < nnz - 1) & (tl.load(col_ptr + offs + 1, offs < nnz - 1, 0) <= col)
    _report(counts_ptr, tl.zeros([1], tl.int32), (offs < nnz) & ((col < 0) | (col >= width)), falls.to(tl.int32))
    if first <= row_count:
        start = tl.load(crow_ptr + offs, offs <= row_count, 0)
        stop = tl.load(crow_ptr + offs + 1, offs < row_count, 0)
        bad = ((offs < row_count) & (stop < start)) | ((offs == 0) & (start != 0))
        bad |= (offs == row_count) & (start != nnz)
        follows = (start > 0) & (start < stop) & (start < nnz)
        excused = follows & (tl.load(col_ptr + start, follows, 0) <= tl.load(col_ptr + start - 1, follows, 0))
        _report(counts_ptr + tl.num_programs(0).to(tl.int64) * 3, bad, tl.zeros([1], tl.int32), -excused.to(tl.int32))


@triton.jit(do_not_specialize=["row_count", "width", "nnz"])
def inspect_coo(row_ptr, col_ptr, counts_ptr, row_count, width, nnz, BLOCK: tl.constexpr):
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    present, is_followed = offs < nnz, offs < nnz - 1
    row, next_row = tl.load(row_ptr + offs, present, 0), tl.load(row_ptr + offs + 1, is_followed, 0)
    col, next_col = tl.load(col_ptr + offs, present, 0), tl.load(col_ptr + offs + 1, is_followed, 0)
    falls = is_followed & ((next_row < row) | ((next_row == row) & (next_col <= col)))
    bad_rows, bad_columns = (row < 0) | (row >= row_count), (col < 0) | (col >= width)
    _report(counts_ptr, present & bad_rows, present & bad_columns, falls.to(tl.int32))
