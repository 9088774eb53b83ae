"""Tiles for sparse attention."""

from __future__ import annotations

from typing import NamedTuple

import torch

from tilewright.kernels.shared.dot import SMALLEST, DotTile
from tilewright.kernels.shared.sizes import power_of_two
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target


class AttentionTile(NamedTuple):
    """A program owns `m` rows, and visits `n` at a step. `k` and `v` hold the widths of keys and of values."""

    m: int
    n: int
    k: int
    v: int
    warps: int = 4
    stages: int = 1

    def options(self, target: Target, dtype: torch.dtype) -> dict[str, int]:
        return DotTile(self.m, self.n, self.k, self.warps, self.stages).options(target, dtype) | {"BLOCK_V": self.v}

    def shared_bytes(self, dtype: torch.dtype) -> int:
        """An upper bound: the owners' rows, each stage's visited rows, and a tile of scores."""
        return ((self.m + self.n * self.stages) * (self.k + self.v) + self.m * self.n) * dtype.itemsize


@TileChoice
def attention_tile(
    target: Target, owners: int, key_width: int, value_width: int, dtype: torch.dtype, backward: bool
) -> AttentionTile:
    """`owners` is the size of the mask's own tiles, which `m` must divide."""
    k, v = power_of_two(key_width, SMALLEST), power_of_two(value_width, SMALLEST)
    if target.is_cpu:
        return AttentionTile(owners, 64, k, v)
    # Registers hold the accumulators, and in the backward pass two tiles of scores besides.
    row_bytes = max(k, v) * dtype.itemsize * (2 if backward else 1)
    m = owners if dtype.itemsize == 2 and row_bytes <= 512 else min(owners, 32)
    n = 64 if dtype.itemsize == 2 and row_bytes <= 128 else 32 if row_bytes <= 256 else SMALLEST
    if not (target.has_tma or target.is_amd):
        # Before sm_90 the operands of a product pass through registers too.
        n = min(n, SMALLEST if backward else 32)
    # The first stage goes to the indices, so copying rows ahead takes three.
    tile = AttentionTile(m, n, k, v, 8 if row_bytes > 512 else 4, 1 if target.is_amd else 3)
    for smaller in ({"n": SMALLEST}, {"m": SMALLEST}, {"stages": 1}):
        if tile.shared_bytes(dtype) > target.shared_memory:
            tile = tile._replace(**smaller)
    return tile
