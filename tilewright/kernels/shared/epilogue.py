"""What follows a product: its scale, bias and activation, and the sum of its splits."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.activations import ACTIVATIONS, NO_ACTIVATION
from tilewright.kernels.shared.dot import zeros_for
from tilewright.kernels.shared.strided import broadcast_strides
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.sizes import cdiv, index_type, multiples_of_8
from tilewright.kernels.tiling.space import plane, powers
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target


@triton.jit
def activate_and_store(acc, out_ptr, pre_ptr, offsets, mask, ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr):
    if pre_ptr is not None:
        tl.store(pre_ptr + offsets, acc, mask)
    if ACTIVATION is not None:
        acc = ACTIVATION(acc, PARAMETER)
    tl.store(out_ptr + offsets, acc, mask)


@triton.jit
def scale_and_add_bias(acc, alpha, beta, bias_ptr, bias_strides, offs_m, offs_n, M, N, SCALED: tl.constexpr):
    if SCALED:
        acc *= tl.cast(alpha, acc.dtype)
    if bias_ptr is not None:
        if bias_strides.row is None:
            bias = tl.load(bias_ptr + offs_n * bias_strides.column, offs_n < N, other=0)[None, :]
        else:
            offsets = offs_m[:, None] * bias_strides.row + offs_n[None, :] * bias_strides.column
            bias = tl.load(bias_ptr + offsets, (offs_m[:, None] < M) & (offs_n[None, :] < N), other=0)
        bias = bias.to(acc.dtype)
        if SCALED:
            bias *= tl.cast(beta, acc.dtype)
        acc += bias
    return acc


@triton.jit
def sum_splits_kernel(
    partial_ptr, M, N, splits,
    out_ptr, pre_ptr, bias_ptr, bias_strides, alpha: tl.float64, beta: tl.float64,
    SCALED: tl.constexpr, ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr,
    MULTIPLES_OF_8: tl.constexpr, INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Sum a contiguous (batch, splits, M, N) over its splits, in order, and run the epilogue."""
    if MULTIPLES_OF_8 is not None:
        N = math.assume_multiples_of_8((N,), MULTIPLES_OF_8, 0)[0]
    tiles_m, tiles_n = math.cdiv(M, BLOCK_M), math.cdiv(N, BLOCK_N)
    program = tl.program_id(0).to(INDEX)
    batch = program // (tiles_m * tiles_n)
    offs_m = program // tiles_n % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = program % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    offsets = offs_m[:, None] * N + offs_n[None, :]
    mask = (offs_m[:, None] < M) & (offs_n[None, :] < N)
    acc = zeros_for(partial_ptr.dtype.element_ty, BLOCK_M, BLOCK_N)
    for split in range(splits):
        acc += tl.load(partial_ptr + (batch * splits + split) * M * N + offsets, mask, other=0)
    acc = scale_and_add_bias(acc, alpha, beta, bias_ptr, bias_strides, offs_m, offs_n, M, N, SCALED)
    activate_and_store(acc, out_ptr, pre_ptr, batch * M * N + offsets, mask, ACTIVATION, PARAMETER)


class BiasStrides(NamedTuple):
    """`row` is None when all rows share the bias."""

    row: int | None
    column: int


class Epilogue(NamedTuple):
    """`out = activation(alpha * product + beta * bias)`. `pre`, if given, gets the activation's input."""

    out: Spec
    pre: Spec | None = None
    bias: Spec | None = None
    activation: str | None = None
    alpha: float = 1.0
    beta: float = 1.0

    def activation_arguments(self) -> dict[str, Any]:
        """Those of `activate_and_store`."""
        activation = NO_ACTIVATION if self.activation is None else ACTIVATIONS[self.activation]
        return dict(out_ptr=self.out, pre_ptr=self.pre, ACTIVATION=activation.value, PARAMETER=activation.parameter)

    def arguments(self) -> dict[str, Any]:
        """Those of `scale_and_add_bias` too."""
        bias, strides = self.bias if self.beta else None, None
        if bias is not None:
            row, column = broadcast_strides(bias, 2)
            strides = BiasStrides(row or None, column)
        scaled = self.alpha != 1 or (bias is not None and self.beta != 1)
        scaling = dict(bias_ptr=bias, bias_strides=strides, alpha=self.alpha, beta=self.beta, SCALED=scaled)
        return self.activation_arguments() | scaling


class SumTile(NamedTuple):
    m: int
    n: int


@tunable(plane({"m": powers(1, 256), "n": powers(16, 512)}))
def sum_splits(target: Target, n: int) -> SumTile:
    columns = 16 if n <= 16 else 128
    return SumTile((4096 if target.is_cpu else 16 * target.warp_size) // columns, columns)


def finish_splits(plan: Plan, partials: Spec, epilogue: Epilogue) -> None:
    """Finish a split product from its contiguous (batch, splits, M, N) partial sums."""
    batch, splits, m, n = partials.shape
    tile = sum_splits(plan.target, n)
    plan.launch(
        sum_splits_kernel,
        (batch * cdiv(m, tile.m) * cdiv(n, tile.n),),
        partial_ptr=partials,
        M=m,
        N=n,
        splits=splits,
        **epilogue.arguments(),
        MULTIPLES_OF_8=multiples_of_8(plan.target, n),
        INDEX=index_type(partials, epilogue.bias),
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
    )
