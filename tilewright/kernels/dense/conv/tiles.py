"""Tiles for convolutions. A run is the part of the reduction that is contiguous in the source."""

from typing import Any

import torch

from tilewright.kernels.shared.dot import SMALLEST, DotTile, cpu_tile, gpu_tile, wide_type_tile
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.limits import dot_fits, dot_space, splits_fit
from tilewright.kernels.tiling.sizes import power_of_two
from tilewright.runtime.targets import Target

_CACHED_ELEMENTS = 2**16
_TALLEST = 512


def merges_taps(target: Target, depth: int, taps: int, padded: bool) -> bool:
    """A GPU gains only when one tap's channels would leave most of the smallest dot empty."""
    if target.is_cpu:
        # Two deep taps, as in a strided gradient, would gain too little to pay for compiling another kernel.
        return taps > 2 or depth < 128
    # A merged run cannot be clamped to the image, and sm_100 is reported to read masked addresses.
    return depth < SMALLEST and not (padded and target.name == "sm_100")


def transposes_weight_grad(target: Target, width: int, run: int) -> bool:
    """A CPU's vectors lie along the product's columns, and a short run would leave much of them empty."""
    return target.is_cpu and run < 4 * SMALLEST and run % SMALLEST != 0 and width % SMALLEST == 0


def writes_planes(target: Target, plane: int) -> bool:
    """A tile is stored once for each image that it touches. On a GPU, such stores would rarely be aligned."""
    return target.is_cpu and plane >= 32


def _largest_gpu_tile(target: Target, dtype: torch.dtype, costly_loads: bool) -> DotTile:
    if dtype.itemsize > 2:
        return wide_type_tile(dtype)
    # Triton convolutions are reported to go wrong at 8 warps.
    if costly_loads:
        return DotTile(64, 64, 32, 4, 4)
    # Elsewhere a wider tile and its pointers need every register, or more.
    return DotTile(128, 128, 64, 4, 3) if target.name in ("sm_90", "gfx942") else DotTile(128, 64, 64, 4, 3)


def _fits(target: Target, tile: Any, problem: Any) -> bool:
    return dot_fits(target, tile, problem.dtype.itemsize)


def _weight_grad_fits(target: Target, tile: Any, problem: Any) -> bool:
    outputs = problem.groups * problem.width * problem.runs * problem.run
    return splits_fit(tile, outputs, problem.pixels) and _fits(target, tile, problem)


@tunable(dot_space(_fits, may_split=False, exact=["runs"]))
def conv(
    target: Target, groups: int, pixels: int, width: int, run: int, runs: int, dtype: torch.dtype, costly_loads: bool
) -> DotTile:
    if not target.is_cpu:
        largest = _largest_gpu_tile(target, dtype, costly_loads)
        return gpu_tile(target, largest, groups, pixels, width, run, dtype, may_split=False)
    tile = cpu_tile(target, groups, pixels, width, run * runs, may_split=False)
    # Each step packs its weights again. A narrow tile leaves room in the cache for more pixels to share that.
    if width <= 64 and groups == 1 and pixels >= 16 * _TALLEST * target.processors:
        tile = tile._replace(m=_TALLEST)
    return tile._replace(
        n=power_of_two(width, SMALLEST, tile.n), k=SMALLEST if run <= SMALLEST else 64 if run <= 64 else 256
    )


@tunable(dot_space(_weight_grad_fits, may_split=True, exact=["runs"]))
def conv_weight_grad(
    target: Target, groups: int, pixels: int, width: int, run: int, runs: int, dtype: torch.dtype, costly_loads: bool
) -> DotTile:
    if not target.is_cpu:
        largest = _largest_gpu_tile(target, dtype, costly_loads)
        return gpu_tile(target, largest, groups * runs, width, run, pixels, dtype, may_split=True)
    tile = DotTile(64 if width <= 64 else 256, 64 if run <= 64 else 256, 128)
    programs = groups * runs * tile.tiles_in(width, run)
    # A split's pixels should stay in cache for all its programs, but outweigh the partial sums that it writes.
    each = max(_CACHED_ELEMENTS // (groups * (width + run)), 8 * runs * min(width, run))
    splits = max(pixels // each, 1 if programs >= 4 * target.processors else min(target.processors, pixels // 1024))
    return tile._replace(splits=max(1, splits))
