"""Tiles for group norm."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.sizes import cdiv, power_of_two
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target

# A group this small is not worth more launches, even if processors stay idle.
_SMALL_GROUP = 16384


class ImageTile(NamedTuple):
    channels: int
    pixels: int
    warps: int


class GroupTile(NamedTuple):
    splits: int
    members: int


def _snug(size: int, smallest: int, largest: int) -> int:
    """The longest side, down to `smallest`, with which at most an eighth is masked."""
    side = power_of_two(size, 1, largest)
    while side > smallest and 8 * size < 7 * side * cdiv(size, side):
        side //= 2
    return side


@TileChoice
def image_tile(target: Target, channels: int, pixels: int, channels_last: bool, is_double: bool) -> ImageTile:
    """Each tile leaves a few sums for each of its channels, so it should span many pixels."""
    elements = 2048 if is_double else 4096
    if channels_last:
        across = _snug(channels, 32, 64)
        return ImageTile(across, power_of_two(pixels, 2, elements // across), 8)
    along = _snug(pixels, 256, 1024)
    return ImageTile(power_of_two(channels, 1, elements // along), along, 8)


@TileChoice
def group_tile(target: Target, members: int) -> GroupTile:
    across = power_of_two(members, 4, 32)
    return GroupTile((32 if target.is_cpu else 512) // across, across)


def whole_group_tile(target: Target, groups: int, members: int, pixels: int) -> ImageTile | None:
    """For a program that takes a contiguous group alone. None if there are too few groups to keep the device busy."""
    if groups < target.processors and members * pixels > _SMALL_GROUP:
        return None
    return _whole_group_tile(target, members, pixels)


@TileChoice
def _whole_group_tile(target: Target, members: int, pixels: int) -> ImageTile:
    elements = 256 if target.is_cpu else 2048
    along = _snug(pixels, 64 if target.is_cpu else 256, elements)
    across = _snug(members, 1, elements // along)
    # Eight 16-bit values are the widest load of a thread.
    warps = 1 if target.is_cpu else power_of_two(across * along // (8 * target.warp_size), 1, 8)
    return ImageTile(across, along, warps)
