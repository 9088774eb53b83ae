"""Looking up rows of a table, and its dense gradient."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewright.kernels.shared.segments import sum_rows_by_id
from tilewright.kernels.tables.embedding import lookup
from tilewright.ops.embedding import ID_DTYPES
from tilewright.serving.registry import require_floats, require_size, require_valid, serves


@serves("embedding")
def embedding(weight: Tensor, ids: Tensor, *options_of_backward: Any) -> Tensor:
    require_valid(weight.dim() == 2 and ids.dtype in ID_DTYPES)
    require_size("embedding", ids.numel() * weight.shape[1])
    require_floats(weight)
    return lookup(weight, ids)


@serves("embedding_dense_backward")
def embedding_backward(grad: Tensor, ids: Tensor, rows: int, padding: int, by_frequency: bool) -> Tensor:
    require_valid(grad.dim() and grad.shape[:-1].numel() == ids.numel() and ids.dtype in ID_DTYPES)
    require_size("embedding", grad.numel() and max(grad.numel(), rows * grad.shape[-1]))
    require_floats(grad)
    by_id = grad.reshape(-1, grad.shape[-1])
    return sum_rows_by_id(ids.reshape(-1), by_id, rows, skipped_id=padding, average=by_frequency)
