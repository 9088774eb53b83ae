"""Tiles for sparse convolutions, which turn `depth` channels into `width`."""

from __future__ import annotations

import torch

from tilewright.kernels.shared.dot import SMALLEST, DotTile, wide_type_tile
from tilewright.kernels.shared.sizes import cdiv, power_of_two
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target

# A split should have about this many pairs of its tap, to pay for writing its partial sums.
_PAIRS_OF_A_SPLIT = 512
_MOST_PARTIAL_SUMS = 2**24


def _cpu_side(channels: int, largest: int) -> int:
    """Masked columns cost little, so few sizes are needed."""
    return SMALLEST if channels <= SMALLEST else 64 if channels <= 64 else largest


def _largest_gpu_tile(target: Target, dtype: torch.dtype, costly_loads: bool) -> DotTile:
    """Costly loads need more registers. Row numbers are loaded ahead of their rows, which takes stages too."""
    tile = (
        wide_type_tile(dtype) if dtype.itemsize > 2 else DotTile(64, 64, 32) if costly_loads else DotTile(64, 128, 64)
    )
    return tile._replace(stages=2 if target.is_amd else 3 if dtype.itemsize > 2 else 5)


@TileChoice
def sparse_conv(target: Target, height: int, width: int, depth: int, dtype: torch.dtype, costly_loads: bool) -> DotTile:
    """`height` is that of the table's tiles."""
    if target.is_cpu:
        return DotTile(height, _cpu_side(width, 128), _cpu_side(depth, 128))
    tile = _largest_gpu_tile(target, dtype, costly_loads)
    return tile._replace(m=height, n=power_of_two(width, SMALLEST, tile.n), k=power_of_two(depth, SMALLEST, tile.k))


@TileChoice
def sparse_weight_grad(
    target: Target, pairs: int, taps: int, width: int, depth: int, dtype: torch.dtype, costly_loads: bool
) -> DotTile:
    if target.is_cpu:
        tile = DotTile(_cpu_side(width, 128), _cpu_side(depth, 128), 128)
    else:
        tile = _largest_gpu_tile(target, dtype, costly_loads)
        tile = tile._replace(m=power_of_two(width, SMALLEST, tile.m), n=power_of_two(depth, SMALLEST, tile.n))
    # Taps differ widely in their numbers of pairs, so each processor should get many programs.
    wanted = cdiv((16 if target.is_cpu else 8) * target.processors, taps * tile.tiles_in(width, depth))
    affordable = min(pairs // (taps * _PAIRS_OF_A_SPLIT), _MOST_PARTIAL_SUMS // (taps * width * depth))
    return tile._replace(splits=max(1, min(wanted, affordable)))
