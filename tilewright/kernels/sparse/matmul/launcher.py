"""Launch products with a CSR matrix. Dense operands are 3-D, with one matrix for each of the stacked sparse ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.shared.sizes import accumulator_dtype, cdiv, multiples_of_8
from tilewright.kernels.sparse.matmul import kernels
from tilewright.kernels.sparse.matmul.tiles import ProductTile, product_tile
from tilewright.kernels.unplanned import target_of, transpose
from tilewright.runtime.launch import launch
from tilewright.runtime.pages import in_huge_pages


def _with_adjacent_columns(dense: Tensor) -> Tensor:
    """Each row is read many times, so a copy pays."""
    if dense.stride(2) == 1 or dense.shape[2] <= 1:
        return dense
    if dense.stride(0) == 0 and dense.shape[0] > 1:
        return _with_adjacent_columns(dense[:1]).expand(dense.shape)
    return _transposed(dense.mT) if dense.mT.is_contiguous() and dense.numel() else dense.contiguous()


def _transposed(dense: Tensor) -> Tensor:
    """`dense.mT.contiguous()` of a contiguous tensor."""
    out = in_huge_pages(dense.new_empty(dense.mT.shape))
    if dense.numel():
        transpose(dense, out, dense.shape[0], dense.shape[1], dense.shape[2])
    return out


def by_columns(dense: Tensor) -> Tensor:
    """The same contiguous matrices, stored column by column."""
    return (dense.view(dense.mT.shape) if 1 in dense.shape[1:] else _transposed(dense)).mT


def _layout(dense: Tensor) -> tuple[int, int, int]:
    return dense.shape[2], dense.stride(1), dense.stride(0) if dense.shape[0] > 1 else 0


def _options(dense: Tensor, tile: ProductTile) -> dict[str, Any]:
    width = dense.shape[2]
    prefetched = min(tile.columns, 1 << (width.bit_length() - 1))
    return {
        "MULTIPLES_OF_8": multiples_of_8(target_of(dense), *_layout(dense)),
        "SHARE": tile.share,
        "TILE": (tile.entries, tile.columns, tile.ahead, prefetched),
        "num_warps": tile.warps,
    }


def _launch_checked(kernel: Any, programs: int, *arguments: Any, **options: Any) -> None:
    try:
        launch(kernel, (programs,), *arguments, **options, debug=True, sanitize_overflow=False)
    except KernelAssertionError:
        raise IndexError("A sparse matrix has a column index that is out of range for its shape") from None


def multiply(
    crow: Tensor,
    col: Tensor,
    values: Tensor,
    order: Tensor | None,
    dense: Tensor,
    height: int,
    addend: Tensor | None,
    alpha: float,
    beta: float,
) -> Tensor:
    """alpha * (sparse @ dense) + beta * addend, where the sparse values are `values[order]`, of any float type."""
    matrices, depth, width = dense.shape
    # Faults on a fresh result's small pages would take a CPU half as long as the product.
    out = in_huge_pages(dense.new_empty((matrices, height, width)))
    if not out.numel():
        return out
    dense, tile = _with_adjacent_columns(dense), product_tile(target_of(dense), width)
    row_count, nnz = matrices * height, col.shape[0] if depth else 0
    shares, blocks = cdiv(row_count + nnz, tile.share), cdiv(width, tile.columns)
    firsts = dense.new_empty(shares + 1, dtype=torch.int64)
    pieces = dense.new_empty((shares, width), dtype=accumulator_dtype(dense.dtype))
    tensors = crow, col, values.contiguous(), order, dense, firsts, pieces
    common, options = (*tensors, row_count, nnz, height, depth, shares, _layout(dense)), _options(dense, tile)
    _launch_checked(kernels.multiply_pieces, (shares + 1) * blocks, *common, **options)
    ending = out, addend, None if addend is None else addend.stride(), alpha, beta
    _launch_checked(kernels.multiply_rows, shares * blocks, *common, *ending, **options)
    return out


def sample(crow: Tensor, col: Tensor, left: Tensor, right: Tensor, alpha: float, dtype: torch.dtype) -> Tensor:
    """The entries of alpha * (left @ right.mT) that the indices name."""
    (matrices, height, width), depth, nnz = left.shape, right.shape[1], col.shape[0]
    if not (nnz and left.numel() and depth):
        return left.new_zeros(nnz, dtype=dtype)
    left, right, target = _with_adjacent_columns(left), _with_adjacent_columns(right), target_of(left)
    out, tile = in_huge_pages(left.new_empty(nnz, dtype=dtype)), product_tile(target, width)
    numbers = matrices * height, nnz, height, depth, _layout(left), _layout(right), alpha
    options = _options(right, tile) | {
        "LEFT_EIGHTS": multiples_of_8(target, *_layout(left)),
        "IS_WIDE": width > tile.columns,
    }
    shares = cdiv(matrices * height + nnz, tile.share)
    _launch_checked(kernels.sample_product, shares, crow, col, left, right, out, *numbers, **options)
    return out
