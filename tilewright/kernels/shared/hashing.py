"""Hashes of 64-bit keys, and the search of a hash table. They use integers only, so every device gives the same bits.

A slot is two int64: a key and its value. The value 0 marks an empty slot, so any key can be stored. The number of
slots is a power of two, and they are probed linearly.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.tiling.choice import TileChoice
from tilewright.runtime.targets import Target


@triton.jit
def stir(bits):
    """The two multiplications of `mix`, which are enough where only the high half is wanted."""
    bits = (bits ^ (bits >> 30)) * tl.full((), 0xBF58476D1CE4E5B9, tl.uint64)
    return (bits ^ (bits >> 27)) * tl.full((), 0x94D049BB133111EB, tl.uint64)


@triton.jit
def mix(bits):
    """SplitMix64's finaliser: a bijection of uint64 in which each input bit reaches every output bit."""
    bits = stir(bits)
    return bits ^ (bits >> 31)


@triton.jit
def draw(state, number):
    """Output `number` of the generator that starts at `state`."""
    return mix(state + (tl.cast(number, tl.uint64) + 1) * tl.full((), 0x9E3779B97F4A7C15, tl.uint64))


@triton.jit
def home_slot(keys, slot_count):
    return mix(keys.to(tl.uint64)).to(tl.int64) & (slot_count - 1)


@triton.jit
def normal(state, number):
    """Mean 0 and variance 1, as the sum of twelve uniform numbers of 16 bits. The result is exact in float32."""
    alternate = tl.full((), 0x0000FFFF0000FFFF, tl.uint64)
    sums = tl.full((), 0, tl.uint64)
    for word in tl.static_range(3):
        bits = draw(state, 3 * number + word)
        sums = sums + (bits & alternate) + ((bits >> 16) & alternate)
    return ((sums + (sums >> 32)).to(tl.int32) - 6 * 65535).to(tl.float32) * (1 / 65536)


@triton.jit
def _load_pairs(pairs_ptr, rows, WIDE: tl.constexpr):
    """With no mask to branch on, a CPU has many of these cache misses in flight at once."""
    if WIDE:
        first, second = tl.split(tl.load(pairs_ptr + 2 * rows[:, None] + tl.arange(0, 2)[None, :]))
    else:
        first, second = tl.load(pairs_ptr + 2 * rows), tl.load(pairs_ptr + 2 * rows + 1)
    return first, second


@triton.jit
def probe(slots_ptr, slot_count, keys, wanted, WIDE: tl.constexpr):
    """The value of each wanted key, or 0."""
    slots = home_slot(keys, slot_count)
    values = tl.zeros(keys.shape, tl.int64)
    searching = wanted
    probes = tl.full((), 0, tl.int64)
    while (tl.max(searching.to(tl.int32)) != 0) & (probes < slot_count):
        found_keys, found_values = _load_pairs(slots_ptr, slots, WIDE)
        values = tl.where(searching & (found_keys == keys), found_values, values)
        searching = searching & (found_keys != keys) & (found_values != 0)
        slots = (slots + searching.to(tl.int64)) & (slot_count - 1)
        probes += 1
    return values


@triton.jit
def claim(slots_ptr, slot_count, keys, values):
    """Gives distinct keys their distinct values. A key is absent or has its value, so no slot's key need be read.

    One with the value 0 is left out.
    """
    homes = home_slot(keys, slot_count)
    homeless = values != 0
    probes = tl.full((), 0, tl.int64)
    while (tl.max(homeless.to(tl.int32)) != 0) & (probes < slot_count):
        # Compare-and-swap takes no mask, so a lane that is done swaps 0 for 0.
        slots = (homes + tl.where(homeless, probes, 0)) & (slot_count - 1)
        empty = tl.zeros_like(values)
        before = tl.atomic_cas(slots_ptr + 2 * slots + 1, empty, tl.where(homeless, values, empty), sem="relaxed")
        tl.store(slots_ptr + 2 * slots, keys, homeless & (before == 0))
        homeless = homeless & (before != 0) & (before != values)
        probes += 1
    tl.device_assert(homeless == 0, "the hash table is full")


class KeyTile(NamedTuple):
    """All `keys` of a program probe until the last is done, so a larger tile wastes more lanes."""

    keys: int
    num_warps: int
    wide_loads: bool


@TileChoice
def key_tile(target: Target) -> KeyTile:
    return KeyTile(64, 1, False) if target.is_cpu else KeyTile(2 * target.warp_size, 2, True)
