"""Tiles for kernels that reduce rows."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.choice import TileChoice
from tilewright.kernels.sizes import power_of_two
from tilewright.runtime.targets import Target


class RowTile(NamedTuple):
    """A row that is longer than `columns` is streamed through the tile."""

    rows: int
    columns: int
    warps: int


def row_tile(
    target: Target, length: int, count: int, interleaved: bool, *, usual: int, largest: int, per_thread: int
) -> RowTile:
    """A tile of `usual` elements, or of up to `largest` if it then holds whole rows."""
    fewest_rows = power_of_two(count, 16, 64 if target.is_cpu else 32) if interleaved else 1
    columns = power_of_two(length, 8 if target.is_cpu and not interleaved else 2)
    if columns * fewest_rows > largest:
        columns = min(2 * usual, largest) // fewest_rows
    rows = max(usual // columns, fewest_rows)
    if interleaved:
        rows = power_of_two(count, fewest_rows, rows)
    if target.is_cpu:
        return RowTile(rows, columns, 1)
    return RowTile(rows, columns, power_of_two(rows * columns // (per_thread * target.warp_size), 4, 16))


@TileChoice
def softmax_tile(target: Target, length: int, count: int, interleaved: bool, is_double: bool) -> RowTile:
    if target.is_cpu:
        return row_tile(target, length, count, interleaved, usual=2048, largest=16384, per_thread=1)
    if is_double:
        return row_tile(target, length, count, interleaved, usual=512, largest=2048, per_thread=4)
    largest = 4096 if interleaved else 16384
    return row_tile(target, length, count, interleaved, usual=2048, largest=largest, per_thread=16)
