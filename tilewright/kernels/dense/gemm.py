"""Matrix products."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.dot import (
    SMALLEST,
    DotTile,
    accumulate,
    cpu_tile,
    dot_precision,
    gpu_tile,
    locate_tile,
    share_of_steps,
    wide_type_tile,
    zeros_for,
)
from tilewright.kernels.shared.epilogue import Epilogue, activate_and_store, finish_splits, scale_and_add_bias
from tilewright.kernels.shared.repack import transpose_into
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.limits import dot_fits, dot_space, splits_fit
from tilewright.kernels.tiling.sizes import accumulator_dtype, index_type, multiples_of_8
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import ALIGNMENT, Descriptor, Spec
from tilewright.runtime.targets import Target

# In elements. Speed is not worth more memory than this.
_LARGEST_COPY = 2**24
_LARGE_16_BIT = {
    # Before sm_90 operands pass through registers, and a depth of 64 spills under Triton 3.6.
    "sm_80": (128, 256, 32, 8, 4),
    "sm_86": (128, 128, 32, 4, 4),
    "sm_89": (128, 128, 32, 4, 4),
    "sm_90": (128, 256, 64, 8, 3),
    "sm_100": (128, 256, 64, 4, 4),
}


@triton.jit
def load_strided(source, step):
    a_ptrs, b_ptrs, stride_ak, stride_bk, in_m, in_n, offs_k, K = source
    start = tl.cast(step, offs_k.dtype) * offs_k.shape[0]
    in_k = offs_k < K - start
    a = tl.load(a_ptrs + start * stride_ak, in_m[:, None] & in_k[None, :], other=0)
    b = tl.load(b_ptrs + start * stride_bk, in_k[:, None] & in_n[None, :], other=0)
    return a, b


@triton.jit
def gemm_kernel(
    a_ptr, b_ptr, a_strides, b_strides, M, N, K, splits,
    out_ptr, pre_ptr, bias_ptr, bias_strides, alpha: tl.float64, beta: tl.float64,
    SCALED: tl.constexpr, ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr, MULTIPLES_OF_8: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Strides are (batch, row, column). The output is a contiguous (batch, splits, M, N)."""
    if MULTIPLES_OF_8 is not None:
        M, N, K = math.assume_multiples_of_8((M, N, K), MULTIPLES_OF_8, 0)
        a_strides = math.assume_multiples_of_8(a_strides, MULTIPLES_OF_8, 3)
        b_strides = math.assume_multiples_of_8(b_strides, MULTIPLES_OF_8, 6)
    stride_ab, stride_am, stride_ak = a_strides
    stride_bb, stride_bk, stride_bn = b_strides
    tiles_m, tiles_n = math.cdiv(M, BLOCK_M), math.cdiv(N, BLOCK_N)
    program = tl.program_id(0).to(INDEX)
    matrix = program // (tiles_m * tiles_n)
    tile_m, tile_n = locate_tile(program % (tiles_m * tiles_n), tiles_m, tiles_n)
    batch = matrix // splits
    offs_m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_k = tl.arange(0, BLOCK_K).to(INDEX)
    a_ptrs = a_ptr + batch * stride_ab + offs_m[:, None] * stride_am + offs_k[None, :] * stride_ak
    b_ptrs = b_ptr + batch * stride_bb + offs_k[:, None] * stride_bk + offs_n[None, :] * stride_bn
    source = (a_ptrs, b_ptrs, stride_ak, stride_bk, offs_m < M, offs_n < N, offs_k, K)
    first, stop = share_of_steps(math.cdiv(K, BLOCK_K), matrix % splits, splits)
    acc = accumulate(zeros_for(a_ptr.dtype.element_ty, BLOCK_M, BLOCK_N), first, stop, load_strided, source, PRECISION)
    acc = scale_and_add_bias(acc, alpha, beta, bias_ptr, bias_strides, offs_m, offs_n, M, N, SCALED)
    offsets = (matrix * M + offs_m[:, None]) * N + offs_n[None, :]
    mask = (offs_m[:, None] < M) & (offs_n[None, :] < N)
    activate_and_store(acc, out_ptr, pre_ptr, offsets, mask, ACTIVATION, PARAMETER)


class Described(NamedTuple):
    a_desc: Any
    b_desc: Any
    first_m: Any
    first_n: Any
    a_transposed: bool
    b_transposed: bool


@triton.jit
def _load_described(source, step):
    """A descriptor covers a matrix as it is stored."""
    a_desc, b_desc = source.a_desc, source.b_desc
    if source.a_transposed:
        a = a_desc.load([step * a_desc.block_shape[0], source.first_m]).T
    else:
        a = a_desc.load([source.first_m, step * a_desc.block_shape[1]])
    if source.b_transposed:
        b = b_desc.load([source.first_n, step * b_desc.block_shape[1]]).T
    else:
        b = b_desc.load([step * b_desc.block_shape[0], source.first_n])
    return a, b


@triton.jit
def persistent_gemm_kernel(
    a_desc, b_desc, M, N, K, out_ptr, pre_ptr, bias_ptr, bias_strides, alpha: tl.float64, beta: tl.float64,
    SCALED: tl.constexpr, ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program for each multiprocessor takes tile after tile, loading the next while it finishes the last.

    `out_ptr` and `pre_ptr` are descriptors too.
    """
    tiles_m, tiles_n = math.cdiv(M, BLOCK_M), math.cdiv(N, BLOCK_N)
    for number in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        tile_m, tile_n = locate_tile(tl.cast(number, tl.int32), tiles_m, tiles_n)
        first_m, first_n = tile_m * BLOCK_M, tile_n * BLOCK_N
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        acc = accumulate(
            acc,
            0,
            math.cdiv(K, BLOCK_K),
            _load_described,
            Described(a_desc, b_desc, first_m, first_n, A_TRANSPOSED, B_TRANSPOSED),
            "ieee",
        )
        offs_m, offs_n = first_m + tl.arange(0, BLOCK_M), first_n + tl.arange(0, BLOCK_N)
        acc = scale_and_add_bias(acc, alpha, beta, bias_ptr, bias_strides, offs_m, offs_n, M, N, SCALED)
        if pre_ptr is not None:
            pre_ptr.store([first_m, first_n], acc.to(pre_ptr.dtype))
        if ACTIVATION is not None:
            acc = ACTIVATION(acc, PARAMETER)
        out_ptr.store([first_m, first_n], acc.to(out_ptr.dtype))


_SMALLEST_DOT_FOR_8_WARPS = 64 * 128


def _fits(target: Target, tile: Any, problem: Any) -> bool:
    itemsize = problem.dtype.itemsize
    if not splits_fit(tile, problem.batch * problem.m * problem.n, problem.k):
        return False
    if target.is_cpu:
        return True
    if tile.warps == 8 and tile.m * tile.n < _SMALLEST_DOT_FOR_8_WARPS:
        return False
    if not tile.persistent:
        return dot_fits(target, tile, itemsize)
    may_stay = target.has_tma and problem.aligned and itemsize == 2 and problem.batch == tile.splits == 1
    # It stores through shared memory while it loads. A fused epilogue may have two outputs, both float32.
    return may_stay and dot_fits(target, tile, itemsize, 8 if problem.fused else itemsize)


@tunable(dot_space(_fits, may_split=True, warps=(4, 8), persistent=(False, True)))
def gemm(target: Target, batch: int, m: int, n: int, k: int, dtype: torch.dtype, fused: bool, aligned: bool) -> DotTile:
    """`fused` says that the epilogue needs registers or shared memory of its own. Operands that are not
    `aligned` are loaded an element at a time, each through a register and a pointer.
    """
    if target.is_cpu:
        if max(m, n, k) <= 32 and batch > 1:
            return DotTile(32, 32, 32)
        tile = cpu_tile(target, batch, m, n, k, may_split=True)
        # The dot packs nothing for so few rows, and only needs long runs of memory.
        return tile._replace(m=SMALLEST, k=1024) if m <= 2 and k >= 1024 * tile.splits else tile
    if dtype.itemsize > 2:
        largest = wide_type_tile(dtype)
    elif not aligned:
        largest = DotTile(64, 64, 32, 4, 3)
    elif m <= SMALLEST:
        largest = DotTile(16, 64, 128, 4, 4)
    elif fused or target.name not in _LARGE_16_BIT:
        largest = DotTile(128, 128, 64, 8, 3)
    else:
        largest = DotTile(*_LARGE_16_BIT[target.name])
    tile = gpu_tile(target, largest, batch, m, n, k, dtype, may_split=True)
    # A program gains by staying only if it gets several tiles.
    stays = target.has_tma and dtype.itemsize == 2 and batch == 1 and tile.tiles_in(m, n) >= 2 * target.processors
    # Its output tile leaves through shared memory, in the place of a fourth stage.
    return tile._replace(persistent=True, stages=min(tile.stages, 3)) if stays and aligned and m > SMALLEST else tile


def multiply(plan: Plan, a: Spec, b: Spec, epilogue: Epilogue) -> None:
    """Multiply two matrices, or two batches of them, with any strides. The outputs are contiguous."""
    out, target = epilogue.out, plan.target
    if not out.numel():
        return
    (batch, m, k), n = (1, *a.shape)[-3:], b.shape[-1]
    fused = epilogue.bias is not None or epilogue.activation is not None or out.dtype != a.dtype
    # On a CPU, each column of tiles would copy an A that is stored by columns again.
    is_by_columns = batch == 1 and a.mT.is_contiguous() and not a.is_contiguous()
    if is_by_columns and target.is_cpu and m >= 64 and n >= 1024 and m * k <= _LARGEST_COPY:
        transpose_into(plan, a, by_rows := plan.empty(a.shape, a.dtype), 1, k, m)
        a = by_rows
    a_strides, b_strides = matrix_strides(a), matrix_strides(b)
    aligned = target.is_cpu or (is_aligned_matrix(a, a_strides) and is_aligned_matrix(b, b_strides))
    tile = gemm(target, batch, m, n, k, a.dtype, fused, aligned)
    if tile.persistent and tile.splits == batch == 1 and _launch_persistent(plan, a, b, epilogue, tile):
        return
    direct = epilogue
    if tile.splits > 1:
        direct = Epilogue(plan.empty((batch, tile.splits, m, n), accumulator_dtype(a.dtype)))
    plan.launch(
        gemm_kernel,
        (batch * tile.splits * tile.tiles_in(m, n),),
        a_ptr=a,
        b_ptr=b,
        a_strides=a_strides,
        b_strides=b_strides,
        M=m,
        N=n,
        K=k,
        splits=tile.splits,
        **direct.arguments(),
        # M matters only where it is contiguous. Elsewhere it would multiply the variants as batch sizes change.
        MULTIPLES_OF_8=multiples_of_8(target, m if a_strides.row == 1 else 1, n, k, *a_strides, *b_strides),
        PRECISION=dot_precision(target, a.dtype, "matmul"),
        INDEX=index_type(a, b, direct.out, direct.bias),
        **tile.options(target, a.dtype),
    )
    if tile.splits > 1:
        finish_splits(plan, direct.out, epilogue)


class MatrixStrides(NamedTuple):
    batch: int
    row: int
    column: int


def matrix_strides(x: Spec) -> MatrixStrides:
    """An axis of one element is never stepped along. It counts as the contiguous one if no other is."""
    batch, row, column = (0, *x.strides)[-3:]
    if x.shape[-1] == 1:
        column = 0 if row == 1 and x.shape[-2] > 1 else 1
    if x.shape[-2] == 1:
        row = 0 if column == 1 else 1
    return MatrixStrides(batch, row, column)


def is_aligned_matrix(x: Spec, strides: MatrixStrides) -> bool:
    """Whether its rows, or its columns, are whole runs of eight elements that start on 16 bytes."""
    length, across = (x.shape[-1], strides.row) if strides.column == 1 else (x.shape[-2], strides.column)
    return x.is_aligned and 1 in (strides.row, strides.column) and length % 8 == across % 8 == strides.batch % 8 == 0


def _describe(matrix: Spec, rows: int, columns: int) -> Descriptor | None:
    """For tiles of this shape, if the tensor memory accelerator can address the matrix or its transpose."""
    if matrix.stride(-1) != 1:
        matrix, rows, columns = matrix.mT, columns, rows
    (lines, length), (spacing, step) = matrix.shape[-2:], matrix.strides[-2:]
    is_aligned = matrix.is_aligned and spacing * matrix.itemsize % ALIGNMENT == 0
    if not (is_aligned and step == 1 and 0 < length <= spacing and 0 < lines < 2**31 and length < 2**31):
        return None
    return Descriptor(matrix, (lines, length), (spacing, step), (rows, columns))


def _launch_persistent(plan: Plan, a: Spec, b: Spec, epilogue: Epilogue, tile: DotTile) -> bool:
    """False if some tensor's layout rules it out."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    a_desc, b_desc = _describe(a, tile.m, tile.k), _describe(b, tile.k, tile.n)
    out, pre = (None if x is None else _describe(x, tile.m, tile.n) for x in (epilogue.out, epilogue.pre))
    if a_desc is None or b_desc is None or out is None or index_type(epilogue.bias) != tl.int32:
        return False
    plan.launch(
        persistent_gemm_kernel,
        (min(plan.target.processors, tile.tiles_in(m, n)),),
        a_desc=a_desc,
        b_desc=b_desc,
        M=m,
        N=n,
        K=k,
        **epilogue.arguments() | {"out_ptr": out, "pre_ptr": pre},
        A_TRANSPOSED=a.stride(-1) != 1,
        B_TRANSPOSED=b.stride(-1) != 1,
        **tile.options(plan.target, a.dtype),
    )
    return True
