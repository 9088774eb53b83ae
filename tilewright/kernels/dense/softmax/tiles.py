"""Tiles for kernels that reduce rows."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.sizes import power_of_two
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.limits import row_space
from tilewright.runtime.targets import Target


class RowTile(NamedTuple):
    """A row that is longer than `columns` is streamed through the tile."""

    rows: int
    columns: int
    warps: int


def gpu_row_tile(target: Target, length: int, count: int, interleaved: bool, largest: int, per_thread: int) -> RowTile:
    """Short rows share a tile. One that holds whole rows may have up to `largest` elements."""
    fewest_rows = power_of_two(count, 16, 32) if interleaved else 1
    columns = power_of_two(length, 2)
    if columns * fewest_rows > largest:
        columns = min(256 * per_thread, largest) // fewest_rows
    rows = max(min(4 * target.warp_size * per_thread, largest) // columns, fewest_rows)
    if interleaved:
        rows = power_of_two(count, fewest_rows, rows)
    return RowTile(rows, columns, power_of_two(rows * columns // (per_thread * target.warp_size), 4, 16))


@tunable(row_space("length"))
def softmax_tile(target: Target, length: int, count: int, interleaved: bool, is_double: bool) -> RowTile:
    if not target.is_cpu:
        largest, per_thread = (2048, 4) if is_double else (4096 if interleaved else 16384, 16)
        return gpu_row_tile(target, length, count, interleaved, largest, per_thread)
    if interleaved:
        return RowTile(power_of_two(count, 16, 128), power_of_two(length, 2) if length <= 128 else 16, 1)
    columns = power_of_two(length, 8)
    # Masked columns cost as much as real ones. Past a quarter of a long row, a second pass is cheaper.
    if columns > 16384 or (columns > 512 and 4 * length < 3 * columns):
        return RowTile(1, 256, 1)
    return RowTile(max(1024 // columns, 1), columns, 1)
