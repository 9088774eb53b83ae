"""Launch softmax and log-softmax. Results are contiguous, as PyTorch's are."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.kernels.dense.softmax import kernels
from tilewright.kernels.dense.softmax.tiles import softmax_tile
from tilewright.kernels.shared.rows import rows_of
from tilewright.kernels.shared.sizes import index_type
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.launch import launch
from tilewright.runtime.pages import in_huge_pages


def softmax(x: torch.Tensor, dim: int, log: bool, dtype: torch.dtype) -> torch.Tensor:
    y = in_huge_pages(x.new_empty(x.shape, dtype=dtype))
    _launch_rows(kernels.softmax_forward, (x, y), dim, log)
    return y


def softmax_backward(grad: torch.Tensor, y: torch.Tensor, dim: int, log: bool, dtype: torch.dtype) -> torch.Tensor:
    dx = in_huge_pages(y.new_empty(y.shape, dtype=dtype))
    _launch_rows(kernels.softmax_backward, (grad, y, dx), dim, log)
    return dx


def _launch_rows(kernel: Any, tensors: tuple[torch.Tensor, ...], dim: int, log: bool) -> None:
    first = tensors[0]
    if not first.numel():
        return
    rows = rows_of(first.shape or (1,), dim, *[tensor.stride() or (1,) for tensor in tensors])
    length, count = rows.sizes[:2]
    tile = softmax_tile(target_of(first), length, count, rows.interleaved, first.dtype == torch.float64)
    launch(
        kernel,
        (rows.programs(tile.rows),),
        *tensors,
        rows.sizes,
        *rows.strides,
        LOG=log,
        STREAMED=length > tile.columns,
        BLOCK_ROWS=tile.rows,
        BLOCK_COLUMNS=tile.columns,
        INDEX=index_type(*tensors),
        num_warps=tile.warps,
    )
