"""Tiled GEMM. Convolutions share its main loop, its tile order and the end of its epilogue."""

import triton
import triton.language as tl

from tilewright.kernels.shared.math import cdiv, round_to_tf32, widen, with_eights

# This many rows of tiles are finished together, so that their operands stay in cache.
GROUP_M = tl.constexpr(8)


@triton.jit
def locate_tile(number, tiles_m, tiles_n):
    first = number // (GROUP_M * tiles_n) * GROUP_M
    height = tl.minimum(tiles_m - first, GROUP_M)
    within = number % (GROUP_M * tiles_n)
    return first + within % height, within // height


@triton.jit
def zeros_for(operand_dtype: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    return widen(tl.zeros((BLOCK_M, BLOCK_N), operand_dtype))


@triton.jit
def accumulate(acc, first, stop, LOAD: tl.constexpr, source, PRECISION: tl.constexpr):
    """Add the product of the two tiles that `LOAD(source, step)` gives, for each step."""
    for step in range(first, stop):
        a, b = LOAD(source, step)
        if PRECISION == "tf32":
            a, b = round_to_tf32(a), round_to_tf32(b)
        acc = tl.dot(a, b, acc, input_precision=PRECISION, out_dtype=acc.dtype)
    return acc


@triton.jit
def share_of_steps(steps, split, splits):
    each = cdiv(steps, splits)
    return split * each, tl.minimum(split * each + each, steps)


@triton.jit
def activate_and_store(acc, out_ptr, pre_ptr, offsets, mask, ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr):
    if pre_ptr is not None:
        tl.store(pre_ptr + offsets, acc, mask)
    if ACTIVATION is not None:
        acc = ACTIVATION(acc, PARAMETER)
    tl.store(out_ptr + offsets, acc, mask)


@triton.jit
def _scale_and_add_bias(acc, alpha, beta, bias_ptr, bias_strides, offs_m, offs_n, M, N, SCALED: tl.constexpr):
    """The first of `bias_strides` is None when all rows share the bias."""
    if SCALED:
        acc *= tl.cast(alpha, acc.dtype)
    if bias_ptr is not None:
        if bias_strides[0] is None:
            bias = tl.load(bias_ptr + offs_n * bias_strides[1], offs_n < N, other=0)[None, :]
        else:
            offsets = offs_m[:, None] * bias_strides[0] + offs_n[None, :] * bias_strides[1]
            bias = tl.load(bias_ptr + offsets, (offs_m[:, None] < M) & (offs_n[None, :] < N), other=0)
        bias = bias.to(acc.dtype)
        if SCALED:
            bias *= tl.cast(beta, acc.dtype)
        acc += bias
    return acc


@triton.jit
def _load_strided(source, step):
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
    SCALED: tl.constexpr, ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr, EIGHTS: tl.constexpr,
    PRECISION: tl.constexpr, INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """Strides are (batch, row, column). The output is a contiguous (batch, splits, M, N)."""
    if EIGHTS is not None:
        M, N, K = with_eights((M, N, K), EIGHTS, 0)
        a_strides, b_strides = with_eights(a_strides, EIGHTS, 3), with_eights(b_strides, EIGHTS, 6)
    tiles_m, tiles_n = cdiv(M, BLOCK_M), cdiv(N, BLOCK_N)
    program = tl.program_id(0).to(INDEX)
    matrix = program // (tiles_m * tiles_n)
    tile_m, tile_n = locate_tile(program % (tiles_m * tiles_n), tiles_m, tiles_n)
    batch = matrix // splits
    offs_m = tile_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = tile_n * BLOCK_N + tl.arange(0, BLOCK_N)
    offs_k = tl.arange(0, BLOCK_K).to(INDEX)
    a_ptrs = a_ptr + batch * a_strides[0] + offs_m[:, None] * a_strides[1] + offs_k[None, :] * a_strides[2]
    b_ptrs = b_ptr + batch * b_strides[0] + offs_k[:, None] * b_strides[1] + offs_n[None, :] * b_strides[2]
    source = (a_ptrs, b_ptrs, a_strides[2], b_strides[1], offs_m < M, offs_n < N, offs_k, K)
    first, stop = share_of_steps(cdiv(K, BLOCK_K), matrix % splits, splits)
    acc = accumulate(zeros_for(a_ptr.dtype.element_ty, BLOCK_M, BLOCK_N), first, stop, _load_strided, source, PRECISION)
    acc = _scale_and_add_bias(acc, alpha, beta, bias_ptr, bias_strides, offs_m, offs_n, M, N, SCALED)
    offsets = (matrix * M + offs_m[:, None]) * N + offs_n[None, :]
    mask = (offs_m[:, None] < M) & (offs_n[None, :] < N)
    activate_and_store(acc, out_ptr, pre_ptr, offsets, mask, ACTIVATION, PARAMETER)


@triton.jit
def _load_described(source, step):
    """A descriptor covers a matrix as it is stored. The last two of `source` say which operands are transposed."""
    a_desc, b_desc, first_m, first_n = source[0], source[1], source[2], source[3]
    if not source[4]:
        a = a_desc.load([first_m, step * a_desc.block_shape[1]])
    else:
        a = a_desc.load([step * a_desc.block_shape[0], first_m]).T
    if not source[5]:
        b = b_desc.load([step * b_desc.block_shape[0], first_n])
    else:
        b = b_desc.load([first_n, step * b_desc.block_shape[1]]).T
    return a, b


@triton.jit
def persistent_gemm_kernel(
    a_desc, b_desc, M, N, K, out_desc, pre_desc, bias_ptr, bias_strides, alpha: tl.float64, beta: tl.float64,
    SCALED: tl.constexpr, ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr,
    A_TRANSPOSED: tl.constexpr, B_TRANSPOSED: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """One program for each multiprocessor takes tile after tile, loading the next while it finishes the last."""
    tiles_m, tiles_n = cdiv(M, BLOCK_M), cdiv(N, BLOCK_N)
    for number in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
        tile_m, tile_n = locate_tile(tl.cast(number, tl.int32), tiles_m, tiles_n)
        first_m, first_n = tile_m * BLOCK_M, tile_n * BLOCK_N
        acc = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        acc = accumulate(
            acc,
            0,
            cdiv(K, BLOCK_K),
            _load_described,
            (a_desc, b_desc, first_m, first_n, A_TRANSPOSED, B_TRANSPOSED),
            "ieee",
        )
        offs_m, offs_n = first_m + tl.arange(0, BLOCK_M), first_n + tl.arange(0, BLOCK_N)
        acc = _scale_and_add_bias(acc, alpha, beta, bias_ptr, bias_strides, offs_m, offs_n, M, N, SCALED)
        if pre_desc is not None:
            pre_desc.store([first_m, first_n], acc.to(pre_desc.dtype))
        if ACTIVATION is not None:
            acc = ACTIVATION(acc, PARAMETER)
        out_desc.store([first_m, first_n], acc.to(out_desc.dtype))


@triton.jit
def sum_splits_kernel(
    partial_ptr, M, N, splits,
    out_ptr, pre_ptr, bias_ptr, bias_strides, alpha: tl.float64, beta: tl.float64,
    SCALED: tl.constexpr, ACTIVATION: tl.constexpr, PARAMETER: tl.constexpr,
    EIGHTS: tl.constexpr, INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Sum a contiguous (batch, splits, M, N) over its splits, in order, and run the epilogue."""
    if EIGHTS is not None:
        N = with_eights((N,), EIGHTS, 0)[0]
    tiles_m, tiles_n = cdiv(M, BLOCK_M), cdiv(N, BLOCK_N)
    program = tl.program_id(0).to(INDEX)
    batch = program // (tiles_m * tiles_n)
    offs_m = program // tiles_n % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)
    offs_n = program % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    offsets = offs_m[:, None] * N + offs_n[None, :]
    mask = (offs_m[:, None] < M) & (offs_n[None, :] < N)
    acc = zeros_for(partial_ptr.dtype.element_ty, BLOCK_M, BLOCK_N)
    for split in range(splits):
        acc += tl.load(partial_ptr + (batch * splits + split) * M * N + offsets, mask, other=0)
    acc = _scale_and_add_bias(acc, alpha, beta, bias_ptr, bias_strides, offs_m, offs_n, M, N, SCALED)
    activate_and_store(acc, out_ptr, pre_ptr, batch * M * N + offsets, mask, ACTIVATION, PARAMETER)
