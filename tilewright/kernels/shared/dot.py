"""The main loop that GEMM, convolution and sparse convolution share, and the shapes of its tiles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.kernels.shared import math
from tilewright.kernels.tiling.sizes import cdiv, power_of_two
from tilewright.runtime.settings import PRECISION_SETTINGS
from tilewright.runtime.targets import Target

# This many rows of tiles are finished together, so that their operands stay in cache.
GROUP_M = tl.constexpr(8)
# A dot's tile is never smaller.
SMALLEST = 16
# Below this many multiply-adds, waking a second CPU thread costs more than it saves.
_WORTH_A_THREAD = 2**18


@triton.jit
def locate_tile(number, tiles_m, tiles_n):
    first = number // (GROUP_M * tiles_n) * GROUP_M
    height = tl.minimum(tiles_m - first, GROUP_M)
    within = number % (GROUP_M * tiles_n)
    return first + within % height, within // height


@triton.jit
def zeros_for(operand_dtype: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    return math.widen(tl.zeros((BLOCK_M, BLOCK_N), operand_dtype))


@triton.jit
def accumulate(acc, first, stop, LOAD: tl.constexpr, source, PRECISION: tl.constexpr):
    """Add the product of the two tiles that `LOAD(source, step)` gives, for each step."""
    for step in range(first, stop):
        a, b = LOAD(source, step)
        if PRECISION == "tf32":
            a, b = math.round_to_tf32(a), math.round_to_tf32(b)
        acc = tl.dot(a, b, acc, input_precision=PRECISION, out_dtype=acc.dtype)
    return acc


@triton.jit
def share_of_steps(steps, split, splits):
    each = math.cdiv(steps, splits)
    return split * each, tl.minimum(split * each + each, steps)


class DotTile(NamedTuple):
    m: int
    n: int
    k: int
    warps: int = 4
    stages: int = 1
    splits: int = 1
    persistent: bool = False

    def tiles_in(self, m: int, n: int) -> int:
        return cdiv(m, self.m) * cdiv(n, self.n)

    def options(self, target: Target, dtype: torch.dtype) -> dict[str, int]:
        # With no stated limit, NVIDIA's assembler spills to stay under round numbers of registers.
        limit = (
            {"maxnreg": min(255, 2048 // self.warps)} if target.name.startswith("sm_") and dtype.itemsize == 2 else {}
        )
        return limit | {
            "BLOCK_M": self.m,
            "BLOCK_N": self.n,
            "BLOCK_K": self.k,
            "num_warps": self.warps,
            "num_stages": self.stages,
        }


def wide_type_tile(dtype: torch.dtype) -> DotTile:
    return DotTile(64, 64, 16, 4, 3) if dtype == torch.float64 else DotTile(64, 64, 32, 4, 3)


def cpu_tile(target: Target, batch: int, m: int, n: int, k: int, *, may_split: bool) -> DotTile:
    """Large tiles pack their operands least often. Masked rows and columns cost little, so few sizes are needed."""
    tile = DotTile(64 if m <= 64 else 256, 16 if n <= 16 else 64 if n <= 64 else 256, 64 if k <= 64 else 256)
    # The float32 sums and the packed B are read again for each few rows.
    while tile.n > 64 and 4 * (tile.m + tile.k) * tile.n > target.cache_bytes:
        tile = tile._replace(n=tile.n // 2)
    threads = min(target.processors, max(1, batch * m * n * k // _WORTH_A_THREAD))
    if may_split and batch * tile.tiles_in(m, n) < threads and k >= 4 * max(m, n):
        splits = min(threads // (batch * tile.tiles_in(m, n)), cdiv(k, tile.k))
        tile = tile._replace(splits=splits)
    while max(tile.m, tile.n) > 64 and _idle_share(tile, batch, m, n, threads) > 0.1:
        tile = _halved(tile)
    return tile


def _idle_share(tile: DotTile, batch: int, m: int, n: int, threads: int) -> float:
    """About how long threads wait for the last tile, as a share of the whole."""
    if threads == 1:
        return 0.0
    work = batch * tile.splits * m * n / (min(tile.m, m) * min(tile.n, n))
    return (
        1 - work / (cdiv(batch * tile.splits * tile.tiles_in(m, n), threads) * threads) if work < 4 * threads else 0.0
    )


def gpu_tile(
    target: Target, largest: DotTile, batch: int, m: int, n: int, k: int, dtype: torch.dtype, *, may_split: bool
) -> DotTile:
    """Shrink `largest` to the problem and to shared memory. Then split or shrink it until most of the card has work."""
    tile = largest._replace(
        m=power_of_two(m, SMALLEST, largest.m),
        n=power_of_two(n, SMALLEST, largest.n),
        k=power_of_two(k, SMALLEST, largest.k),
        stages=2 if target.is_amd else largest.stages,
    )
    while (tile.m + tile.n) * tile.k * dtype.itemsize * tile.stages > target.shared_memory:
        tile = tile._replace(stages=tile.stages - 1) if tile.stages > 2 else tile._replace(k=tile.k // 2)
    # Each split needs enough steps to fill its pipeline and to pay for writing its partial sums.
    # A thin float32 product takes shorter ones: a GPU adds its terms one by one, where cuBLAS would use a tree.
    fewest_steps = 2 if dtype == torch.float32 and min(m, n) <= SMALLEST else 8
    most_splits = max(1, k // (fewest_steps * tile.k)) if may_split else 1
    while max(tile.m, tile.n) > 64 and 4 * batch * tile.tiles_in(m, n) * most_splits < 3 * target.processors:
        tile = _halved(tile)
    # Four warps alone cannot keep a multiprocessor busy.
    blocks = target.processors * (2 if tile.m * tile.n < 128 * 128 or tile.warps == 4 else 1)
    splits = max(1, min(blocks // max(1, batch * tile.tiles_in(m, n)), most_splits))
    if splits > 1 and tile.m * tile.n > 128 * 128:
        return gpu_tile(target, _halved(tile), batch, m, n, k, dtype, may_split=may_split)
    return tile._replace(splits=splits, warps=4 if tile.m * tile.n < 128 * 128 else tile.warps)


def _halved(tile: DotTile) -> DotTile:
    return tile._replace(n=tile.n // 2) if tile.n >= tile.m else tile._replace(m=tile.m // 2)


def dot_precision(target: Target, dtype: torch.dtype, operator: str) -> str:
    has_tf32 = dtype == torch.float32 and target.has_tf32
    return "tf32" if has_tf32 and PRECISION_SETTINGS[operator].fp32_precision == "tf32" else "ieee"
