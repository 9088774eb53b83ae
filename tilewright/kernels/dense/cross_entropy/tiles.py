"""Tiles for cross entropy. Its kernels stream each row once, so a tile need not hold a whole one."""

from __future__ import annotations

from tilewright.kernels.shared.rows import RowTile, gpu_row_tile
from tilewright.kernels.shared.sizes import cdiv, power_of_two
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.limits import row_space
from tilewright.runtime.targets import Target

# Fewer logits than this are not worth the launches of another chunk.
_FEWEST_LOGITS = 2**20


@tunable(row_space("classes"))
def cross_entropy_tile(target: Target, classes: int, count: int, interleaved: bool, is_double: bool) -> RowTile:
    if not target.is_cpu:
        largest, per_thread = (1024, 4) if is_double else (4096, 8)
        return gpu_row_tile(target, classes, count, interleaved, largest, per_thread)
    if interleaved:
        return RowTile(power_of_two(count, 16, 256), power_of_two(classes, 2, 8), 1)
    # Short steps along a row let the prefetcher work while the exponentials are computed.
    columns = power_of_two(classes, 8, 256)
    return RowTile(1024 // columns, columns, 1)


def chunk_rows(target: Target, rows: int, logits_per_row: int) -> int:
    """How many rows of a linear layer's logits to hold at once: an eighth of a large batch, and half of a small one.

    Each chunk reads and writes the whole weight gradient, and it takes `enough` rows to hide that behind arithmetic.
    """
    enough = 256 if target.is_cpu else 2048
    share = max(cdiv(rows, 8), min(cdiv(rows, 2), 128))
    count = max(min(share, enough), _FEWEST_LOGITS // max(logits_per_row, 1), 1)
    # Every chunk then starts on an address that is as well aligned as the first one's.
    return count if count < 16 else cdiv(count, 16) * 16
