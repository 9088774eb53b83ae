"""The inputs on which the sparse optimizers are checked."""

import torch
from torch import Tensor

from tilewright.cases.maker import Maker
from tilewright.kernels.tiling.sizes import accumulator_dtype


def table_and_gradient(make: Maker, rows: int, width: int, count: int) -> list[Tensor]:
    """Four ids in five are the same, so that their rows are summed in pieces.

    Gradients are multiples of 2^-10. Their sums are then exact in float32, whatever the order of additions.
    """
    ids = make.randint(rows, count) * (make.randint(5, count) == 0)
    return [make.randn(rows, width), ids, (make.randn(count, width) * 1024).round() / 1024]


def with_gradient(weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    table = weight.clone()
    table.grad = torch.sparse_coo_tensor(ids[None], rows.clone(), table.shape, check_invariants=False)
    return table


def dense_gradient(weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """Summed one row after the other, in the type of our sums."""
    dtype = accumulator_dtype(weight.dtype)
    return torch.zeros_like(weight, dtype=dtype).index_put_((ids,), rows.to(dtype), accumulate=True)
