"""A mask in the form that the kernels read.

The forward pass and the queries' gradient cut the queries into tiles, and visit each tile's distinct keys. The other
gradients cut the keys into tiles, and visit their queries. Whichever is cut is called the owner. A band or a block
gives a short list that fills its tiles, and a scattered mask still costs only a constant times its entries.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tilewright.kernels.tiling.sizes import cdiv

WIDE, NARROW = 64, 16
# What a visit costs a narrow tile, as a share of what it costs a wide one.
_NARROW_COST = 0.45


class Sweep(NamedTuple):
    """All int32. `bounds` is (masks, tiles, 3): where a tile's list starts, where its full visits end, and where its
    partial ones do. A full visit is paired with all the tile's owners. Bit `i` of `low`, continued in `high`, says that
    owner `i` is paired with that element of `visited`. Narrow tiles have an empty `high`.
    """

    bounds: Any
    visited: Any
    low: Any
    high: Any

    @property
    def owners(self) -> int:
        return WIDE if self.high.numel() else NARROW


def build_layout(
    matrices: Sequence[tuple[torch.Tensor, torch.Tensor]], masks: int, queries: int, keys: int
) -> list[torch.Tensor]:
    """The sweep by queries, then that by keys. Each of `matrices` is the CSR indices of some masks stacked by rows."""
    lengths = torch.cat([crow.diff() for crow, _ in matrices]).long()
    key = torch.cat([col for _, col in matrices]).long()
    row = torch.repeat_interleave(lengths, output_size=len(key))
    mask, query = row // max(queries, 1), row % max(queries, 1)
    return [*_sweep(mask, query, key, masks, queries, keys), *_sweep(mask, key, query, masks, keys, queries)]


def sweeps_of(layout: Sequence[torch.Tensor]) -> tuple[Sweep, Sweep]:
    return Sweep(*layout[:4]), Sweep(*layout[4:])


def _sweep(mask: torch.Tensor, owner: torch.Tensor, other: torch.Tensor, masks: int, owners: int, others: int) -> Sweep:
    size, tiles, others = WIDE, cdiv(owners, WIDE), max(others, 1)
    pairs, visit = torch.unique((mask * tiles + owner // WIDE) * others + other, return_inverse=True)
    # No entry repeats, so adding sets the bits.
    words = torch.zeros_like(pairs).index_add_(0, visit, 1 << (owner % WIDE))
    tile, visited = pairs // others, pairs % others

    quarters = (words[:, None] >> torch.arange(0, WIDE, NARROW, device=words.device)) & (2**NARROW - 1)
    # A mask with no entries must be narrow, since its `high` is empty.
    if int(quarters.count_nonzero()) * _NARROW_COST <= len(words):
        visit, quarter = quarters.nonzero(as_tuple=True)
        size, tiles = NARROW, tiles * (WIDE // NARROW)
        tile, visited, words = tile[visit] * (WIDE // NARROW) + quarter, visited[visit], quarters[visit, quarter]
    if max(len(words), owners, others) >= 2**31 - 2**10:
        raise RuntimeError("attention: the mask is too large. Its sides and its tiles' visits must fit in 31 bits")

    present = (owners - tile % max(tiles, 1) * size).clamp_(max=size)
    # Two shifts, since one by 64 is undefined.
    is_partial = words != ~((-1 << (present - 1)) << 1)
    parts, order = torch.sort(2 * tile + is_partial, stable=True)
    edges = torch.searchsorted(parts, torch.arange(2 * masks * tiles + 1, device=parts.device)).int()
    bounds = torch.stack([edges[:-1:2], edges[1::2], edges[2::2]], 1).view(masks, tiles, 3)
    words = words[order]
    high = words >> 32 if size == WIDE else words[:0]
    return Sweep(bounds, visited[order].int(), words.int(), high.int())
