"""Launch matrix products."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.kernels.dense.elementwise.activations import ACTIVATIONS
from tilewright.kernels.dense.gemm import tiles
from tilewright.kernels.dense.gemm.kernels import gemm_kernel, persistent_gemm_kernel, sum_splits_kernel
from tilewright.kernels.shared.repack.launcher import transpose
from tilewright.kernels.shared.sizes import accumulator_dtype, cdiv, eights, index_type
from tilewright.runtime.launch import launch
from tilewright.runtime.pages import in_huge_pages
from tilewright.runtime.targets import Target, target_of

_TMA_ALIGNMENT = 16


class Epilogue(NamedTuple):
    """`out = activation(alpha * product + beta * bias)`. `pre`, if given, gets the activation's input."""

    out: torch.Tensor
    pre: torch.Tensor | None = None
    bias: torch.Tensor | None = None
    activation: str | None = None
    alpha: float = 1.0
    beta: float = 1.0

    def arguments(self) -> tuple[Any, ...]:
        bias = self.bias if self.beta else None
        scaled = self.alpha != 1 or (bias is not None and self.beta != 1)
        strides = None if bias is None else _broadcast_strides(bias)
        return self.out, self.pre, bias, strides, self.alpha, self.beta, scaled, *activation_constants(self.activation)


def activation_constants(name: str | None) -> tuple[Any, float]:
    return (None, 0.0) if name is None else (ACTIVATIONS[name].value, ACTIVATIONS[name].parameter)


def _broadcast_strides(bias: torch.Tensor) -> tuple[int | None, int]:
    rows, columns = (0, 0, *(stride * (size != 1) for size, stride in zip(bias.shape, bias.stride(), strict=True)))[-2:]
    return rows or None, columns


def _matrix_strides(x: torch.Tensor) -> tuple[int, int, int]:
    """An axis of one element is never stepped along. It counts as the contiguous one if no other is."""
    batch, row, column = (0, *x.stride())[-3:]
    if x.shape[-1] == 1:
        column = 0 if row == 1 and x.shape[-2] > 1 else 1
    if x.shape[-2] == 1:
        row = 0 if column == 1 else 1
    return batch, row, column


def _is_aligned(x: torch.Tensor, strides: tuple[int, int, int]) -> bool:
    """Whether its rows, or its columns, are whole runs of eight elements that start on 16 bytes."""
    length, across = (x.shape[-1], strides[1]) if strides[2] == 1 else (x.shape[-2], strides[2])
    return 1 in strides[1:] and length % 8 == across % 8 == strides[0] % 8 == x.data_ptr() % 16 == 0


def gemm(a: torch.Tensor, b: torch.Tensor, epilogue: Epilogue) -> None:
    """Multiply two matrices, or two batches of them, with any strides. The outputs are contiguous."""
    out, target = epilogue.out, target_of(a)
    if not out.numel():
        return
    (batch, m, k), n = (1, *a.shape)[-3:], b.shape[-1]
    fused = epilogue.bias is not None or epilogue.activation is not None or out.dtype != a.dtype
    if batch == 1 and a.mT.is_contiguous() and not a.is_contiguous() and tiles.transposes_first(target, m, n, k):
        transpose(a, by_rows := in_huge_pages(a.new_empty(a.shape)), 1, k, m)
        a = by_rows
    a_strides, b_strides = _matrix_strides(a), _matrix_strides(b)
    aligned = target.is_cpu or (_is_aligned(a, a_strides) and _is_aligned(b, b_strides))
    tile = tiles.gemm(target, batch, m, n, k, a.dtype, fused, aligned)
    if tile.persistent and tile.splits == batch == 1 and _launch_persistent(a, b, epilogue, tile, target):
        return
    direct = epilogue
    if tile.splits > 1:
        direct = Epilogue(out.new_empty((batch, tile.splits, m, n), dtype=accumulator_dtype(a.dtype)))
    launch(
        gemm_kernel,
        (batch * tile.splits * tile.tiles_in(m, n),),
        *(a, b, a_strides, b_strides, m, n, k, tile.splits, *direct.arguments()),
        # M matters only where it is contiguous. Elsewhere it would multiply the variants as batch sizes change.
        EIGHTS=eights(target, m if a_strides[1] == 1 else 1, n, k, *a_strides, *b_strides),
        PRECISION=tiles.dot_precision(target, a.dtype, "matmul"),
        INDEX=index_type(a, b, direct.out, direct.bias),
        **tile.options(target, a.dtype),
    )
    if tile.splits > 1:
        sum_splits(direct.out, epilogue)


def _describe(matrix: torch.Tensor, rows: int, columns: int) -> TensorDescriptor | None:
    """For tiles of this shape, if the tensor memory accelerator can address the matrix or its transpose."""
    shape, strides, block = list(matrix.shape[-2:]), list(matrix.stride()[-2:]), [rows, columns]
    if strides[1] != 1:
        shape, strides, block = shape[::-1], strides[::-1], block[::-1]
    aligned = matrix.data_ptr() % _TMA_ALIGNMENT == strides[0] * matrix.itemsize % _TMA_ALIGNMENT == 0
    if (
        not aligned
        or strides[1] != 1
        or not 0 < shape[1] <= strides[0]
        or not 0 < shape[0] < 2**31
        or shape[1] >= 2**31
    ):
        return None
    return TensorDescriptor(matrix, shape, strides, block)


def _launch_persistent(
    a: torch.Tensor, b: torch.Tensor, epilogue: Epilogue, tile: tiles.DotTile, target: Target
) -> bool:
    """False if some tensor's layout rules it out."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    operands = _describe(a, tile.m, tile.k), _describe(b, tile.k, tile.n)
    out, pre = (None if x is None else _describe(x, tile.m, tile.n) for x in (epilogue.out, epilogue.pre))
    if None in operands or out is None or index_type(epilogue.bias) != tl.int32:
        return False
    launch(
        persistent_gemm_kernel,
        (min(target.processors, tile.tiles_in(m, n)),),
        *(*operands, m, n, k, out, pre, *epilogue.arguments()[2:], a.stride(-1) != 1, b.stride(-1) != 1),
        **tile.options(target, a.dtype),
    )
    return True


def sum_splits(partials: torch.Tensor, epilogue: Epilogue) -> None:
    """Finish a split product from its contiguous (batch, splits, M, N) partial sums."""
    batch, splits, m, n = partials.shape
    tile = tiles.sum_splits(target_of(partials), n)
    launch(
        sum_splits_kernel,
        (batch * cdiv(m, tile.m) * cdiv(n, tile.n),),
        *(partials, m, n, splits, *epilogue.arguments()),
        EIGHTS=eights(target_of(partials), n),
        INDEX=index_type(partials, epilogue.bias),
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
    )
