"""Tiles for products with a sparse matrix."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.sizes import power_of_two
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target


class ProductTile(NamedTuple):
    """A program takes `share` rows and entries, `entries` at a time. It prefetches for the one `ahead` on, if any."""

    entries: int
    columns: int
    share: int
    ahead: int
    warps: int = 1


@TileChoice
def product_tile(target: Target, width: int) -> ProductTile:
    if target.is_cpu:
        # One entry at a time wastes nothing on short rows, and prefetching keeps several in flight.
        columns = 1 if width == 1 else power_of_two(width, 16, 128)
        return ProductTile(entries=1, columns=columns, share=256, ahead=8 if width >= 16 else 0)
    if width == 1:
        return ProductTile(entries=target.warp_size, columns=1, share=128, ahead=0)
    # A warp to a share. Eight elements a thread make one 128-bit load of a 16-bit operand.
    columns = power_of_two(width, 8, 256)
    # Every share has room for the sum of a piece, so wide operands take long shares.
    return ProductTile(max(2, 8 * target.warp_size // columns), columns, share=max(64, columns), ahead=0)
