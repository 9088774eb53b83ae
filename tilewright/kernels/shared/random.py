"""Dropout's masks. Whether an element stays is a function of a seed and its place, so no mask is ever stored.

A place is a 64-bit row and a 32-bit column. Each row gets two words from SplitMix64, and they key a hash of the column.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared.hashing import draw, mix


class Dropout(NamedTuple):
    """`seed` holds one int64. An element stays if its hash, as an int32, is at least `threshold`."""

    seed: Any
    threshold: int

    @classmethod
    def of(cls, seed: Any, p: float) -> "Dropout":
        return cls(seed, min(round(p * 2**32), 2**32 - 1) - 2**31)


def gain_of(p: float) -> float:
    """What the elements that stay are multiplied by."""
    return 1 / (1 - p) if p < 1 else 0.0


@triton.jit
def row_keys(dropout, rows):
    bits = draw(mix(tl.load(dropout.seed).to(tl.uint64)), rows)
    return bits.to(tl.uint32), (bits >> 32).to(tl.uint32)


@triton.jit
def stays(dropout, start, flips, columns):
    """`start` and `flips` are a row's keys. The hash has the constants of Chris Wellons's lowbias32."""
    bits = start + columns.to(tl.uint32) * tl.full((), 0x9E3779B9, tl.uint32)
    bits = (bits ^ (bits >> 16) ^ flips) * tl.full((), 0x7FEB352D, tl.uint32)
    bits = (bits ^ (bits >> 15)) * tl.full((), 0x846CA68B, tl.uint32)
    return bits.to(tl.int32) >= dropout.threshold
