"""Find out whether a sparse matrix's indices are in range and in order."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.shared.sizes import cdiv
from tilewright.kernels.sparse.indices import kernels
from tilewright.runtime.launch import launch

_BLOCK = 1024


class Faults(NamedTuple):
    """How many row indices or offsets are wrong, columns are out of range, and entries are out of order or repeated."""

    rows: int
    columns: int
    disorder: int


def inspect_indices(rows: Tensor, col: Tensor, row_count: int, width: int, *, compressed: bool) -> Faults:
    """`rows` holds CSR offsets if `compressed`, and otherwise the row of each entry. This waits for the device."""
    nnz = col.shape[0]
    programs = cdiv(max(nnz, row_count + 1 if compressed else 1), _BLOCK)
    counts = col.new_zeros(((1 + compressed) * programs, 3), dtype=torch.int64)
    kernel = kernels.inspect_csr if compressed else kernels.inspect_coo
    launch(kernel, (programs,), rows, col, counts, row_count, width, nnz, _BLOCK)
    return Faults(*counts.sum(0).tolist())
