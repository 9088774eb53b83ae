"""Launch matrix products."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tilewright.kernels.elementwise.activations import ACTIVATIONS
from tilewright.kernels.gemm import tiles
from tilewright.kernels.gemm.kernels import gemm_kernel, sum_splits_kernel
from tilewright.kernels.sizes import accumulator_dtype, cdiv, index_type
from tilewright.runtime.launch import launch
from tilewright.runtime.targets import target_of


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


def gemm(a: torch.Tensor, b: torch.Tensor, epilogue: Epilogue) -> None:
    """Multiply two matrices, or two batches of them, with any strides. The outputs are contiguous."""
    out, target = epilogue.out, target_of(a)
    if not out.numel():
        return
    (batch, m, k), n = (1, *a.shape)[-3:], b.shape[-1]
    fused = epilogue.bias is not None or epilogue.activation is not None
    tile = tiles.gemm(target, batch, m, n, k, a.dtype, fused)
    direct = epilogue
    if tile.splits > 1:
        direct = Epilogue(out.new_empty((batch, tile.splits, m, n), dtype=accumulator_dtype(a.dtype)))
    launch(
        gemm_kernel,
        (batch * tile.splits * tile.count(m, n),),
        *(a, b, _matrix_strides(a), _matrix_strides(b), m, n, k, tile.splits, *direct.arguments()),
        PRECISION=tiles.dot_precision(target, a.dtype, torch.backends.cuda.matmul),
        INDEX=index_type(a, b, direct.out, direct.bias),
        **tile.options(),
    )
    if tile.splits > 1:
        sum_splits(direct.out, epilogue)


def sum_splits(partials: torch.Tensor, epilogue: Epilogue) -> None:
    """Finish a split product from its contiguous (batch, splits, M, N) partial sums."""
    batch, splits, m, n = partials.shape
    tile = tiles.sum_splits(target_of(partials), n)
    launch(
        sum_splits_kernel,
        (batch * cdiv(m, tile.m) * cdiv(n, tile.n),),
        *(partials, m, n, splits, *epilogue.arguments()),
        INDEX=index_type(partials, epilogue.bias),
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
    )
