"""Tiles for batch normalisation, over a tensor seen as (outer, channels, inner)."""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.kernels.shared.sizes import cdiv, power_of_two
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target

# On a GPU each step adds to a running sum in float32, and longer chains would round more. A CPU's are float64.
_MOST_GPU_STEPS, _MOST_CPU_STEPS = 32, 128
_PROGRAMS_A_PROCESSOR = 4
# Fewer elements are not worth a thread.
_LEAST_CPU_WORK = 16384


class NormTile(NamedTuple):
    """A program takes `steps` tiles of the shape `block`."""

    block: tuple[int, int, int]
    steps: int
    warps: int = 4

    def parts(self, outer: int, inner: int) -> int:
        return cdiv(cdiv(outer, self.block[0]) * cdiv(inner, self.block[2]), self.steps)


class MergeTile(NamedTuple):
    parts: int
    channels: int


def _cpu_block(channels: int, inner: int, sums: bool) -> tuple[int, int, int]:
    """One of the outer and inner sides is 1, so that a single reduction folds a tile."""
    if inner == 1:
        if channels <= 48:
            return 32, 16, 1
        # Sums walk down columns. With few rows the hardware still sees one stream, and prefetches it.
        if sums:
            return 8 if channels <= 64 else 32, 64, 1
        return 8, min(max(channels & -channels, 64), 256), 1
    width = 16 if inner <= 32 else 64 if inner <= 256 else 256
    return 1, min(1024 // width, 16), width


def _gpu_block(target: Target, channels: int, inner: int, itemsize: int) -> tuple[int, int, int]:
    """Four warps, and 32 bytes for each thread."""
    elements = 4 * target.warp_size * 32 // itemsize
    if inner == 1:
        width = power_of_two(channels, 8, 64)
        return elements // width, width, 1
    # Large planes come in small batches, which would leave most rows of a tall tile masked.
    width = elements if inner >= 2 * elements else power_of_two(inner, 2, 256)
    depth = max(32 // width, 1)
    return elements // (depth * width), depth, width


@TileChoice
def batch_norm_tile(target: Target, outer: int, channels: int, inner: int, itemsize: int, sums: bool) -> NormTile:
    """Channels are split into as many parts as it takes to occupy the device."""
    block = _cpu_block(channels, inner, sums) if target.is_cpu else _gpu_block(target, channels, inner, itemsize)
    tiles = cdiv(outer, block[0]) * cdiv(inner, block[2])
    parts = cdiv(_PROGRAMS_A_PROCESSOR * target.processors, cdiv(channels, block[1]))
    steps = max(cdiv(tiles, parts), _LEAST_CPU_WORK // math.prod(block) if target.is_cpu else 1)
    return NormTile(block, min(steps, _MOST_CPU_STEPS if target.is_cpu else _MOST_GPU_STEPS))


def merge_tile(target: Target) -> MergeTile:
    return MergeTile(4, 64) if target.is_cpu else MergeTile(128, 4)
