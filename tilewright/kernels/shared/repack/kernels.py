"""Transposition of a batch of matrices, which is what changes an image tensor's memory format."""

import triton
import triton.language as tl

from tilewright.kernels.shared.math import cdiv


@triton.jit
def transpose_kernel(x_ptr, out_ptr, M, N, INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """From contiguous (batch, M, N) to contiguous (batch, N, M)."""
    tiles_m, tiles_n = cdiv(M, BLOCK_M), cdiv(N, BLOCK_N)
    program = tl.program_id(0).to(INDEX)
    start = program // (tiles_m * tiles_n) * M * N
    offs_m = (program // tiles_n % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    offs_n = (program % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    mask = (offs_m < M) & (offs_n < N)
    values = tl.load(x_ptr + start + offs_m * N + offs_n, mask)
    tl.store(out_ptr + start + offs_n * M + offs_m, values, mask)
