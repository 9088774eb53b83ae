"""Tiles for layer and RMS norm."""

from __future__ import annotations

from tilewright.kernels.choice import TileChoice
from tilewright.kernels.sizes import cdiv, power_of_two
from tilewright.kernels.softmax.tiles import RowTile, gpu_row_tile
from tilewright.runtime.targets import Target

# Each step adds to a running sum in float32, and a long one loses digits.
_MOST_STEPS = 32


def _cpu_columns(length: int) -> int:
    """A partly masked tile is copied and costs as much as a full one, so a long row is cut where little is left."""
    whole = power_of_two(length, 8)
    if whole <= 256 or (whole <= 4096 and 8 * length > 7 * whole):
        return whole
    return 128 if length < 1024 and 0 < length % 256 <= 128 else 256


@TileChoice
def norm_tile(target: Target, length: int, is_double: bool) -> RowTile:
    if not target.is_cpu:
        largest, per_thread = (2048, 4) if is_double else (8192, 16)
        return gpu_row_tile(target, length, 1, False, largest, per_thread)
    columns = _cpu_columns(length)
    return RowTile(max(1024 // columns, 1), columns, 1)


@TileChoice
def norm_backward_tile(target: Target, length: int, is_double: bool) -> RowTile:
    """A streaming tile leaves a row of partial sums for each parameter, so it must have several rows itself."""
    if not target.is_cpu:
        largest, per_thread = (2048, 4) if is_double else (8192, 8)
        if length > largest:
            return RowTile(8, 64 * per_thread, 8)
        return gpu_row_tile(target, length, 1, False, largest, per_thread)
    columns = _cpu_columns(length)
    return RowTile(16 if length > columns else max(512 // columns, 1), columns, 1)


def backward_steps(target: Target, tiles: int) -> int:
    """How many tiles of whole rows a program takes. More leave fewer partial sums, and fewer programs."""
    if target.is_cpu:
        return min(max(tiles // 16, 8), _MOST_STEPS)
    return min(cdiv(tiles, 4 * target.processors), _MOST_STEPS)


@TileChoice
def parts_tile(target: Target) -> RowTile:
    return RowTile(8, 256, 1) if target.is_cpu else RowTile(64, 32, 4)
