"""Find each site's neighbours in a hash table, and arrange them in tiles that skip the taps they do not use.

A `neighbours` array is int32 (taps, sites): the row of the source that each site reads through each tap, or -1.
"""

import triton
import triton.language as tl

from tilewright.kernels.shared.hashing import probe

# Sort keys are non-negative int32, and that of padding sorts last.
KEY_BITS, _PADDING_KEY = tl.constexpr(30), tl.constexpr(2**30)


@triton.jit
def _load_axis(geometry_ptr, axes_ptr, count, sites, AXIS: tl.constexpr, STRIDED: tl.constexpr):
    """The quotients and remainders of the padded coordinates by the stride, and the readers' size."""
    geometry_ptr += 3 * AXIS
    padded = tl.load(axes_ptr + (AXIS + 1) * count + sites, sites < count, other=0) + tl.load(geometry_ptr + 2)
    quotients, remainders = padded, tl.zeros_like(padded)
    if STRIDED:
        quotients = padded // tl.load(geometry_ptr + 1)
        remainders = padded - quotients * tl.load(geometry_ptr + 1)
    return quotients, remainders, tl.load(geometry_ptr)


@triton.jit
def _step_along(axis, keys, exists, shift_ptr):
    """Extend the readers' keys by one axis."""
    quotients, remainders, size = axis
    positions = quotients - tl.load(shift_ptr)
    inside = (remainders == tl.load(shift_ptr + 1)) & (positions >= 0) & (positions < size)
    return keys * size + tl.where(inside, positions, 0), exists & inside


@triton.jit(do_not_specialize=["slot_count", "count", "taps"])
def readers_kernel(
    out_ptr, axes_ptr, count: tl.int64, geometry_ptr, taps, slots_ptr, slot_count: tl.int64,
    SEARCHES: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """For each site and each of the first `taps`: the position that reads the site through that tap.

    `axes` is (4, count): batch, z, y, x. `launcher._geometry` describes `geometry`. The output is (taps, count) keys,
    or -1. With SEARCHES, the readers are looked up among the sites themselves, and `taps` are those before the
    centre. The output is then the neighbour array, which starts as -1, and each pair is entered both ways.
    """
    sites = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    batch = tl.load(axes_ptr + sites, sites < count, other=0).to(tl.int64)
    z = _load_axis(geometry_ptr, axes_ptr, count, sites, 0, not SEARCHES)
    y = _load_axis(geometry_ptr, axes_ptr, count, sites, 1, not SEARCHES)
    x = _load_axis(geometry_ptr, axes_ptr, count, sites, 2, not SEARCHES)
    for tap in range(taps):
        shifts_ptr = geometry_ptr + 9 + 6 * tap
        keys, exists = _step_along(z, batch, sites < count, shifts_ptr)
        keys, exists = _step_along(y, keys, exists, shifts_ptr + 2)
        keys, exists = _step_along(x, keys, exists, shifts_ptr + 4)
        if SEARCHES:
            readers = probe(slots_ptr, slot_count, keys, exists, WIDE) - 1
            tl.store(out_ptr + tap * count + readers, sites, readers >= 0)
            tl.store(out_ptr + (2 * taps - tap) * count + sites, readers, sites < count)
        else:
            tl.store(out_ptr + tap * count + sites, tl.where(exists, keys, -1), sites < count)


@triton.jit(do_not_specialize=["count", "padded", "taps"])
def mask_keys_kernel(keys_ptr, neighbours_ptr, ranking_ptr, count: tl.int64, padded, taps, BLOCK: tl.constexpr):
    """Each site's mask of taps, as its place in the Gray code: masks that sort side by side then differ least.

    `ranking` lists the taps from the highest bit down. When they outnumber the bits, several share one.
    """
    sites = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    masks = tl.zeros((BLOCK,), tl.int32)
    for rank in range(taps):
        rows = tl.load(neighbours_ptr + tl.load(ranking_ptr + rank) * count + sites, sites < count, other=-1)
        masks |= (rows >= 0).to(tl.int32) << (KEY_BITS - 1 - rank * KEY_BITS // tl.maximum(taps, KEY_BITS))
    for power in tl.static_range(5):
        masks ^= masks >> (1 << power)
    tl.store(keys_ptr + sites, tl.where(sites < count, masks, _PADDING_KEY), sites < padded)


@triton.jit(do_not_specialize=["count", "taps"])
def arrange_kernel(
    sources_ptr, taps_ptr, used_ptr, neighbours_ptr, order_ptr, count: tl.int64, taps, BLOCK: tl.constexpr
):
    """See `launcher.Table`."""
    tile = tl.program_id(0).to(tl.int64)
    places = tile * BLOCK + tl.arange(0, BLOCK)
    sites = tl.load(order_ptr + places, places < count, other=0)
    used = tl.full((), 0, tl.int32)
    for tap in range(taps):
        rows = tl.where(places < count, tl.load(neighbours_ptr + tap * count + sites), -1)
        if tl.max(rows) >= 0:
            tl.store(sources_ptr + (tile * taps + used) * BLOCK + tl.arange(0, BLOCK), rows)
            tl.store(taps_ptr + tile * taps + used, tap)
            used += 1
    tl.store(used_ptr + tile, used)
