"""Tiles for matrix products."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tilewright.kernels.shared.sizes import cdiv, power_of_two
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.limits import GEMM
from tilewright.kernels.tiling.space import plane, powers
from tilewright.runtime.targets import Target

# A dot's tile is never smaller.
SMALLEST = 16
# Below this many multiply-adds, waking a second CPU thread costs more than it saves.
_WORTH_A_THREAD = 2**18
# In elements. Speed is not worth more memory than this.
_LARGEST_COPY = 2**24
# Where torch says whether an operator may use tf32. The older getters raise once a user has set these.
PRECISION_SETTINGS: dict[str, Any] = {"matmul": torch.backends.cuda.matmul, "conv": torch.backends.cudnn.conv}  # type: ignore[attr-defined]
_LARGE_16_BIT = {
    # Before sm_90 operands pass through registers, and a depth of 64 spills under Triton 3.6.
    "sm_80": (128, 256, 32, 8, 4),
    "sm_86": (128, 128, 32, 4, 4),
    "sm_89": (128, 128, 32, 4, 4),
    "sm_90": (128, 256, 64, 8, 3),
    "sm_100": (128, 256, 64, 4, 4),
}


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


class SumTile(NamedTuple):
    m: int
    n: int


@tunable(GEMM)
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


def transposes_first(target: Target, m: int, n: int, k: int) -> bool:
    """Whether to copy an A that is stored by columns into rows. On a CPU, each column of tiles would copy it again."""
    return target.is_cpu and m >= 64 and n >= 1024 and m * k <= _LARGEST_COPY


@tunable(plane({"m": powers(1, 256), "n": powers(16, 512)}))
def sum_splits(target: Target, n: int) -> SumTile:
    columns = 16 if n <= 16 else 128
    return SumTile((4096 if target.is_cpu else 16 * target.warp_size) // columns, columns)


def wide_type_tile(dtype: torch.dtype) -> DotTile:
    return DotTile(64, 64, 16, 4, 3) if dtype == torch.float64 else DotTile(64, 64, 32, 4, 3)


def cpu_tile(target: Target, batch: int, m: int, n: int, k: int, *, may_split: bool) -> DotTile:
    """Large tiles pack their operands least often. Masked rows and columns cost little, so few sizes are needed."""
    tile = DotTile(64 if m <= 64 else 256, 16 if n <= 16 else 64 if n <= 64 else 256, 64 if k <= 64 else 256)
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
