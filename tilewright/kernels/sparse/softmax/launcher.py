"""Launch softmax over the entries of each CSR row."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.kernels.shared.sizes import accumulator_dtype, cdiv
from tilewright.kernels.sparse.softmax import kernels
from tilewright.kernels.sparse.softmax.tiles import sparse_softmax_tile
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.launch import launch
from tilewright.runtime.pages import in_huge_pages


def softmax(crow: Tensor, x: Tensor) -> Tensor:
    return _normalize(crow, x.contiguous(), None)


def softmax_backward(crow: Tensor, y: Tensor, grad: Tensor) -> Tensor:
    return _normalize(crow, y.contiguous(), grad.contiguous())


def _normalize(crow: Tensor, x: Tensor, grad: Tensor | None) -> Tensor:
    row_count, nnz, out = crow.shape[0] - 1, x.shape[0], in_huge_pages(x.new_empty(x.shape))
    if not (nnz and row_count):
        return out
    tile = sparse_softmax_tile(target_of(x))
    shares = cdiv(row_count + nnz, tile.share)
    pieces, wholes = (x.new_empty((shares, 2), dtype=accumulator_dtype(x.dtype)) for _ in range(2))
    common = crow, x, grad, x.new_empty(shares + 1, dtype=torch.int64), row_count, nnz
    sizes = tile.share, tile.entries
    launch(kernels.summarize_pieces, (shares + 1,), *common, pieces, *sizes, num_warps=tile.warps)
    launch(kernels.normalize_rows, (shares,), *common, pieces, wholes, out, *sizes, num_warps=tile.warps)
    if nnz >= tile.share:
        launch(kernels.normalize_pieces, (shares,), *common, wholes, out, *sizes, num_warps=tile.warps)
    return out
