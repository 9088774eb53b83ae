"""Copies scattered rows between contiguous matrices, on any devices."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

SLAB_BYTES = 4 << 20


def slabs_of(count: int, row_bytes: int) -> Iterator[slice]:
    step = max(1, SLAB_BYTES // row_bytes)
    return (slice(start, start + step) for start in range(0, count, step))


def bytes_a_row(matrix: Tensor) -> int:
    return matrix.shape[1] * matrix.itemsize


def copy_rows(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    """The matrices have one width and dtype."""
    source_rows, target_rows = source_rows.to(source.device), target_rows.to(target.device)
    for slab in slabs_of(len(source_rows), bytes_a_row(source)):
        put_rows(target, target_rows[slab], source.index_select(0, source_rows[slab]).to(target.device))


def put_rows(target: Tensor, rows: Tensor, values: Tensor) -> None:
    wide = _widened(target)
    wide.index_copy_(0, rows, values.view(wide.dtype))


def zero_rows(target: Tensor, rows: Tensor) -> None:
    _widened(target).index_fill_(0, rows.to(target.device), 0)


def ascending_distinct(numbers: Tensor) -> Tensor:
    """`unique`, for integers on the CPU. Numpy sorts a few thousand ten times faster."""
    ordered = np.sort(numbers.numpy())
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return torch.from_numpy(ordered[is_first])


def _widened(matrix: Tensor) -> Tensor:
    """The same bits in the fewest elements, since torch scatters them one by one."""
    dtypes = (torch.complex128, torch.int64, torch.int32, matrix.dtype)
    return matrix.view(next(each for each in dtypes if bytes_a_row(matrix) % each.itemsize == 0))
