"""Change the memory format of a tensor. Images and volumes are transposed in tiles."""

from math import prod
from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.shared.layout import memory_format
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.sizes import cdiv, index_type, power_of_two
from tilewright.kernels.tiling.space import plane, powers
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target


@triton.jit
def transpose_kernel(x_ptr, out_ptr, M, N, INDEX: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    """From contiguous (batch, M, N) to contiguous (batch, N, M)."""
    tiles_m, tiles_n = math.cdiv(M, BLOCK_M), math.cdiv(N, BLOCK_N)
    program = tl.program_id(0).to(INDEX)
    start = program // (tiles_m * tiles_n) * M * N
    offs_m = (program // tiles_n % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    offs_n = (program % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    mask = (offs_m < M) & (offs_n < N)
    values = tl.load(x_ptr + start + offs_m * N + offs_n, mask)
    tl.store(out_ptr + start + offs_n * M + offs_m, values, mask)


class TransposeTile(NamedTuple):
    m: int
    n: int


@tunable(plane({"m": powers(2, 1024), "n": powers(2, 1024)}))
def transpose(target: Target, m: int, n: int) -> TransposeTile:
    short = power_of_two(min(m, n), 2, 32) if target.is_cpu else power_of_two(min(m, n), 16, 64)
    long = power_of_two(max(m, n), 64, (2048 if target.is_cpu else 4096) // short)
    return TransposeTile(short, long) if m < n else TransposeTile(long, short)


def in_format(plan: Plan, x: Spec, channels_last: bool) -> Spec:
    """`x` itself if it is dense in that format, else a copy that is."""
    layout = memory_format(channels_last, x.ndim)
    if x.is_contiguous(memory_format=layout):
        return x
    repack(plan, x, out := plan.empty(x.shape, x.dtype, layout))
    return out


def repack(plan: Plan, x: Spec, out: Spec) -> None:
    """Copy into a tensor that is dense in one of the two formats."""
    to_planes = out.is_contiguous()
    is_in_the_other = x.is_contiguous(memory_format=memory_format(to_planes, x.ndim)) and x.is_contiguous() != to_planes
    if x.ndim not in (4, 5) or not is_in_the_other:
        plan.copy(out, x)
        return
    (batch, channels), pixels = x.shape[:2], prod(x.shape[2:])
    m, n = (pixels, channels) if to_planes else (channels, pixels)
    transpose_into(plan, x, out, batch, m, n)


def transpose_into(plan: Plan, x: Spec, out: Spec, batch: int, m: int, n: int) -> None:
    """Read x's memory as (batch, m, n), and write out's as (batch, n, m)."""
    tile = transpose(plan.target, m, n)
    grid = (batch * cdiv(m, tile.m) * cdiv(n, tile.n),)
    plan.launch(
        transpose_kernel, grid, x_ptr=x, out_ptr=out, M=m, N=n, INDEX=index_type(x), BLOCK_M=tile.m, BLOCK_N=tile.n
    )
