"""Copies scattered rows between contiguous matrices, on any devices.

On a CPU, torch's indexing works element by element. Numpy copies whole rows, several times faster.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

SLAB_BYTES = 4 << 20
# Rows on their way between two matrices on the CPU stay in its cache.
_CACHED_BYTES = 256 << 10


def slabs_of(count: int, row_bytes: int, slab_bytes: int = SLAB_BYTES) -> Iterator[slice]:
    step = max(1, slab_bytes // row_bytes)
    return (slice(start, start + step) for start in range(0, count, step))


def bytes_a_row(matrix: Tensor) -> int:
    return matrix.shape[1] * matrix.itemsize


def move_rows(source: Tensor, source_rows: Tensor, target: Tensor, target_rows: Tensor) -> None:
    """The matrices have one width and dtype."""
    if source.is_cpu and target.is_cpu:
        (taken, given), (old, new) = map(_whole_rows, (source, target)), (source_rows.numpy(), target_rows.numpy())
        for slab in slabs_of(len(old), bytes_a_row(source), _CACHED_BYTES):
            given[new[slab]] = taken.take(old[slab])
    else:
        source_rows, target_rows = source_rows.to(source.device), target_rows.to(target.device)
        for slab in slabs_of(len(source_rows), bytes_a_row(source)):
            target.index_copy_(0, target_rows[slab], source.index_select(0, source_rows[slab]).to(target.device))


def put_rows(target: Tensor, rows: Tensor, values: Tensor) -> None:
    if target.is_cpu:
        _whole_rows(target)[rows.numpy()] = _whole_rows(values)
    else:
        target.index_copy_(0, rows, values)


def ascending_distinct(numbers: Tensor) -> Tensor:
    """`unique`, for integers on the CPU. Numpy sorts a few thousand ten times faster."""
    ordered = np.sort(numbers.numpy())
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return torch.from_numpy(ordered[is_first])


def zero_rows(target: Tensor, rows: Tensor) -> None:
    if target.is_cpu:
        whole_rows = _whole_rows(target)
        whole_rows[rows.numpy()] = np.zeros(1, whole_rows.dtype)
    else:
        target.index_fill_(0, rows.to(target.device), 0)


def _whole_rows(matrix: Tensor) -> np.ndarray:
    return matrix.view(torch.uint8).numpy().view(f"V{bytes_a_row(matrix)}")[:, 0]
