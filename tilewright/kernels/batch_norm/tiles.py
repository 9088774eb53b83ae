"""Tiles for batch normalisation, over a tensor seen as (outer, channels, inner)."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.choice import TileChoice
from tilewright.kernels.sizes import cdiv, power_of_two
from tilewright.runtime.targets import Target

# Each step adds once to a running sum in float32, and longer chains would round more.
_MOST_STEPS = 32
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
        if channels % 256 == 0 and not sums:
            return 8, 256, 1
        return 32, 16 if channels <= 48 else 64, 1
    width = 16 if inner <= 32 else 64 if inner <= 256 else 256
    return 1, min(1024 // width, 16), width


def _gpu_block(target: Target, channels: int, inner: int, itemsize: int) -> tuple[int, int, int]:
    """Four warps, and 32 bytes for each thread."""
    elements = 4 * target.warp_size * 32 // itemsize
    if inner == 1:
        width = power_of_two(channels, 8, 64)
        return elements // width, width, 1
    width = power_of_two(inner, 2, 256)
    depth = max(32 // width, 1)
    return elements // (depth * width), depth, width


@TileChoice
def batch_norm_tile(target: Target, outer: int, channels: int, inner: int, itemsize: int, sums: bool) -> NormTile:
    """Channels are split into as many parts as it takes to occupy the device."""
    block = _cpu_block(channels, inner, sums) if target.is_cpu else _gpu_block(target, channels, inner, itemsize)
    tiles = cdiv(outer, block[0]) * cdiv(inner, block[2])
    parts = cdiv(_PROGRAMS_A_PROCESSOR * target.processors, cdiv(channels, block[1]))
    fewest_steps = _LEAST_CPU_WORK // (block[0] * block[1] * block[2]) if target.is_cpu else 1
    return NormTile(block, min(max(cdiv(tiles, parts), fewest_steps), _MOST_STEPS))


def merge_tile(target: Target) -> MergeTile:
    return MergeTile(4, 64) if target.is_cpu else MergeTile(128, 4)
