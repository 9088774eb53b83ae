"""Find each site's neighbours in a hash table, and arrange them in tiles that skip the taps they do not use.

A `neighbours` array is int32 (taps, sites): the row of the source that each site reads through each tap, or -1.
"""

import triton
import triton.language as tl

from tilewright.kernels.hashing.kernels import probe

# A sort key is a non-negative int32, and the largest one marks padding.
KEY_BITS = tl.constexpr(30)


@triton.jit
def _load_axis(geometry_ptr, axes_ptr, count, sites, AXIS: tl.constexpr):
    """Where each site's window starts, the source's size, the number of taps and the dilation."""
    geometry_ptr += 5 * AXIS
    coordinates = tl.load(axes_ptr + (AXIS + 1) * count + sites, sites < count, other=0).to(tl.int64)
    corners = coordinates * tl.load(geometry_ptr + 2) - tl.load(geometry_ptr + 3)
    return corners, tl.load(geometry_ptr), tl.load(geometry_ptr + 1), tl.load(geometry_ptr + 4)


@triton.jit
def _step_along(axis, keys, wanted, tap):
    """Extend the keys by one axis."""
    corners, size, _, dilation = axis
    coordinates = corners + tap * dilation
    inside = (coordinates >= 0) & (coordinates < size)
    return keys * size + tl.where(inside, coordinates, 0), wanted & inside


@triton.jit(do_not_specialize=["slot_count", "count", "taps", "reverse_start", "reverse_step"])
def neighbours_kernel(
    neighbours_ptr, reverse_ptr, reverse_start: tl.int64, reverse_step: tl.int64, slots_ptr, slot_count: tl.int64,
    axes_ptr, count: tl.int64, geometry_ptr, taps, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Fill the first `taps` rows, and enter each pair in the reverse array, which starts as -1.

    `axes` is (4, count): batch, z, y, x. `geometry` is (3, 5): the source's size, taps, stride, padding and dilation.
    """
    sites = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    batch = tl.load(axes_ptr + sites, sites < count, other=0).to(tl.int64)
    z = _load_axis(geometry_ptr, axes_ptr, count, sites, 0)
    y = _load_axis(geometry_ptr, axes_ptr, count, sites, 1)
    x = _load_axis(geometry_ptr, axes_ptr, count, sites, 2)
    for tap in range(taps):
        line = tap // x[2]
        keys, wanted = _step_along(z, batch, sites < count, line // y[2])
        keys, wanted = _step_along(y, keys, wanted, line % y[2])
        keys, wanted = _step_along(x, keys, wanted, tap % x[2])
        rows = probe(slots_ptr, slot_count, keys, wanted, WIDE) - 1
        tl.store(neighbours_ptr + tap * count + sites, rows, sites < count)
        tl.store(reverse_ptr + reverse_start + tap * reverse_step + rows, sites, rows >= 0)


@triton.jit(do_not_specialize=["count", "padded", "taps"])
def mask_keys_kernel(keys_ptr, neighbours_ptr, ranking_ptr, count: tl.int64, padded, taps, BLOCK: tl.constexpr):
    """Each site's mask of taps, as its place in the Gray code: masks that sort side by side then differ least.

    `ranking` lists the taps from the highest bit down. When they outnumber the bits, several share one.
    """
    sites = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    masks = tl.zeros((BLOCK,), tl.int32)
    for rank in range(taps):
        rows = tl.load(neighbours_ptr + tl.load(ranking_ptr + rank) * count + sites, sites < count, other=-1)
        masks |= tl.where(rows >= 0, 1 << (KEY_BITS - 1 - rank * KEY_BITS // tl.maximum(taps, KEY_BITS)), 0)
    for power in tl.static_range(5):
        masks ^= masks >> (1 << power)
    tl.store(keys_ptr + sites, tl.where(sites < count, masks, 1 << KEY_BITS), sites < padded)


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
