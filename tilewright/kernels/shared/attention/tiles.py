"""The shape of attention's tiles."""

from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.kernels.shared.dot import SMALLEST, DotTile
from tilewright.runtime.targets import Target


class AttentionTile(NamedTuple):
    """A program owns `m` rows. It visits `n` at a step, or `edge` where a mask applies. `k` and `v` hold the widths.

    If `described`, the tensor memory accelerator copies the visited rows.
    """

    m: int
    n: int
    edge: int
    k: int
    v: int
    warps: int = 4
    stages: int = 1
    described: bool = False

    def options(self, target: Target, dtype: torch.dtype) -> dict[str, Any]:
        options: dict[str, Any] = DotTile(self.m, self.n, self.k, self.warps, self.stages).options(target, dtype)
        del options["BLOCK_N"]
        return options | {"STEPS": tl.constexpr((self.n, self.edge)), "BLOCK_V": self.v}

    def shared_bytes(self, dtype: torch.dtype) -> int:
        """An upper bound: the owners' rows, each stage's visited rows, and a tile of scores."""
        return ((self.m + self.n * self.stages) * (self.k + self.v) + self.m * self.n) * dtype.itemsize

    def shrunk_to_fit(self, target: Target, dtype: torch.dtype) -> "AttentionTile":
        tile = self
        for smaller in ({"n": SMALLEST, "edge": SMALLEST}, {"m": SMALLEST}, {"stages": 1}):
            if tile.shared_bytes(dtype) > target.shared_memory:
                tile = tile._replace(**smaller)  # type: ignore[arg-type]
        return tile


def cautious_gpu_tile(target: Target, owners: int, k: int, v: int, dtype: torch.dtype, backward: bool) -> AttentionTile:
    """One that leaves registers for masks, and for loads through pointers. It owns at most so many rows."""
    # Registers hold the accumulators, and in the backward pass two tiles of scores besides.
    row_bytes = max(k, v) * dtype.itemsize * (2 if backward else 1)
    m = owners if dtype.itemsize == 2 and row_bytes <= 512 else min(owners, 32)
    n = 64 if dtype.itemsize == 2 and row_bytes <= 128 else 32 if row_bytes <= 256 else SMALLEST
    if not (target.has_tma or target.is_amd):
        # Before sm_90 the operands of a product pass through registers too.
        n = min(n, SMALLEST if backward else 32)
    # The first stage goes to the indices, so copying rows ahead takes three.
    tile = AttentionTile(m, n, n, k, v, 8 if row_bytes > 512 else 4, 1 if target.is_amd else 3)
    return tile.shrunk_to_fit(target, dtype)
