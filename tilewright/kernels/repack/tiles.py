"""Tiles for transposition."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.choice import TileChoice
from tilewright.kernels.sizes import power_of_two
from tilewright.runtime.targets import Target


class TransposeTile(NamedTuple):
    m: int
    n: int


@TileChoice
def transpose(target: Target, m: int, n: int) -> TransposeTile:
    short = power_of_two(min(m, n), 16, 32 if target.is_cpu else 64)
    long = power_of_two(max(m, n), 64, (2048 if target.is_cpu else 4096) // short)
    return TransposeTile(short, long) if m < n else TransposeTile(long, short)
