"""Tiles for depthwise convolutions."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.sizes import cdiv, power_of_two
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.space import plane, powers
from tilewright.runtime.targets import Target

_MOST_UNROLLED_TAPS = 7
# `taps` must divide the window's, and the default `splits` keep sums short, so neither is tuned.
_SIDES = {"pixels": powers(2, 256), "channels": powers(8, 256)}


class DepthwiseTile(NamedTuple):
    pixels: int
    channels: int
    taps: int
    splits: int = 1


@tunable(plane(_SIDES, exact=["channels", "taps"]))
def depthwise(target: Target, width: int, channels: int, taps: int) -> DepthwiseTile:
    """`width` and `taps` count along one line."""
    # A CPU copies a row of channels that is partly masked, and reads a whole one in place.
    across = min(channels & -channels, 128) if target.is_cpu and channels % 16 == 0 else power_of_two(channels, 16, 64)
    return DepthwiseTile(power_of_two(width, 8, 2048 // across), across, taps if 0 < taps <= _MOST_UNROLLED_TAPS else 1)


@tunable(plane(_SIDES, exact=["channels", "rows", "taps"]))
def depthwise_weight_grad(target: Target, lines: int, width: int, channels: int, rows: int, taps: int) -> DepthwiseTile:
    tile = depthwise(target, width, channels, taps)
    tile = tile._replace(pixels=min(tile.pixels, (2048 if target.is_amd else 1024) // tile.channels))
    programs = rows * taps // tile.taps * cdiv(channels, tile.channels)
    # Short sums round little, and the programs that share a split's lines find them in cache.
    splits = max(cdiv(4 * target.processors, programs), lines * width * channels // 2**16)
    return tile._replace(splits=max(1, min(splits, lines // 8)))
