"""Hashes of 64-bit keys. They use integers only, so every device gives the same bits."""

import triton
import triton.language as tl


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
