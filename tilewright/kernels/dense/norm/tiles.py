"""Tiles for layer and RMS norm."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.rows import RowTile, gpu_row_tile
from tilewright.kernels.shared.sizes import cdiv, power_of_two
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target

# Each step adds to a running sum in float32, and a long one loses digits.
_MOST_STEPS = 32
_CPU_COLUMNS = 256
_LONGEST_HELD_CPU_ROW = 16384
# Each piece is compiled apart.
_MOST_PIECES = 5


class BackwardTile(NamedTuple):
    """A whole row is held as `pieces` tiles side by side. With no pieces it is streamed."""

    rows: int
    columns: int
    warps: int
    pieces: int = 1


def _cpu_columns(length: int) -> int:
    """A partly masked tile is copied, and costs as much as a full one. Half a tile leaves less to mask."""
    half = _CPU_COLUMNS // 2
    return half if length <= _MOST_PIECES * half and cdiv(length, half) % 2 else _CPU_COLUMNS


@TileChoice
def norm_tile(target: Target, length: int, is_double: bool) -> RowTile:
    if not target.is_cpu:
        largest, per_thread = (2048, 4) if is_double else (8192, 16)
        return gpu_row_tile(target, length, 1, False, largest, per_thread)
    if length <= _CPU_COLUMNS:
        columns = power_of_two(length, 8)
        return RowTile(1024 // columns, columns, 1)
    return RowTile(1, _cpu_columns(length), 1)


@TileChoice
def norm_backward_tile(target: Target, length: int, is_double: bool) -> BackwardTile:
    """A streaming tile leaves a row of partial sums for each parameter, so it must have several rows itself."""
    if not target.is_cpu:
        largest, per_thread = (2048, 4) if is_double else (8192, 8)
        if length > largest:
            return BackwardTile(8, 64 * per_thread, 8, pieces=0)
        return BackwardTile(*gpu_row_tile(target, length, 1, False, largest, per_thread))
    if length <= _CPU_COLUMNS:
        columns = power_of_two(length, 8)
        return BackwardTile(512 // columns, columns, 1)
    if length > _LONGEST_HELD_CPU_ROW:
        return BackwardTile(8, 1024, 1, pieces=0)
    columns = power_of_two(cdiv(length, _MOST_PIECES), _cpu_columns(length))
    return BackwardTile(1, columns, 1, pieces=cdiv(length, columns))


def backward_steps(target: Target, tiles: int) -> int:
    """How many tiles of whole rows a program takes. More leave fewer partial sums, and fewer programs."""
    if target.is_cpu:
        return min(max(tiles // 16, 8), _MOST_STEPS)
    return min(cdiv(tiles, 4 * target.processors), _MOST_STEPS)


@TileChoice
def parts_tile(target: Target) -> RowTile:
    return RowTile(8, 256, 1) if target.is_cpu else RowTile(64, 32, 4)
