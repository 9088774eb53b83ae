"""Tiles for transposition."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.shared.sizes import power_of_two
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.space import plane, powers
from tilewright.runtime.targets import Target


class TransposeTile(NamedTuple):
    m: int
    n: int


@tunable(plane({"m": powers(16, 256), "n": powers(16, 256)}))
def transpose(target: Target, m: int, n: int) -> TransposeTile:
    short = power_of_two(min(m, n), 16, 32 if target.is_cpu else 64)
    long = power_of_two(max(m, n), 64, (2048 if target.is_cpu else 4096) // short)
    return TransposeTile(short, long) if m < n else TransposeTile(long, short)
