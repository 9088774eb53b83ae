"""Launch sparse max pooling."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewright.kernels.shared.sizes import cdiv, multiples_of_8
from tilewright.kernels.sparse.pooling.kernels import sparse_max_pool_grad_kernel, sparse_max_pool_kernel
from tilewright.kernels.sparse.pooling.tiles import sparse_pool_tile
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.launch import launch


def max_pool(x: Tensor, neighbours: Tensor, out: Tensor, winners: Tensor) -> None:
    _launch(sparse_max_pool_kernel, out, winners, x, neighbours)


def max_pool_grad(grad: Tensor, winners: Tensor, reverse: Tensor, out: Tensor) -> None:
    _launch(sparse_max_pool_grad_kernel, out, winners, grad, reverse)


def _launch(kernel: Any, out: Tensor, winners: Tensor, source: Tensor, neighbours: Tensor) -> None:
    (taps, count), width, target = neighbours.shape, out.shape[1], target_of(out)
    tile = sparse_pool_tile(target, width)
    launch(
        kernel,
        (cdiv(count, tile.rows) * cdiv(width, tile.columns),),
        *(out, winners, source.contiguous(), neighbours, count, taps, width),
        *(multiples_of_8(target, width), tile.rows, tile.columns),
        num_warps=tile.num_warps,
    )
