"""Find each site's neighbours in a hash table, and arrange them in tiles that skip the taps they do not use.

A `neighbours` array is int32 (taps, sites): the row of the source that each site reads through each tap, or -1.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.kernels.shared.hashing import key_tile, probe
from tilewright.kernels.shared.segments import length_to_sort
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import cdiv
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

# A tensor, or in a planner its spec.
Array = TypeVar("Array", Tensor, Spec)

# Sort keys are non-negative int32, and that of padding sorts last.
KEY_BITS, _PADDING_KEY = tl.constexpr(30), tl.constexpr(2**30)
# Sites whose sort keys one program makes.
_KEY_BLOCK = 256
# Enough to tell rare taps from frequent ones.
_SAMPLED_SITES = 1024


class Window(NamedTuple):
    """Along each axis, position i and tap t read the source at `i * stride - padding + t * dilation`."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)


class Table(NamedTuple, Generic[Array]):
    """Sites in tiles, in the `order` of their masks of taps. All four tensors are int32.

    Tile i uses only the taps `taps[i, :used[i]]`. Through `taps[i, j]`, its sites read the rows `sources[i, j]`.
    """

    sources: Array
    taps: Array
    used: Array
    order: Array


class Pairs(NamedTuple, Generic[Array]):
    """Row `readers[i]` reads row `sources[i]`. The pairs of tap t are those from `starts[t]` to `starts[t + 1]`."""

    readers: Array
    sources: Array
    starts: Array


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

    `axes` is (4, count): batch, z, y, x. `_geometry` describes `geometry`. The output is (taps, count) keys,
    or -1. With SEARCHES, the readers are looked up among the sites themselves, and `taps` are those before the
    centre. The output is then the neighbour array, whose first `taps` rows start as -1. Each pair is entered both ways.
    """
    sites = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    batch = tl.load(axes_ptr + sites, sites < count, other=0).to(tl.int64)
    z = _load_axis(geometry_ptr, axes_ptr, count, sites, 0, not SEARCHES)
    y = _load_axis(geometry_ptr, axes_ptr, count, sites, 1, not SEARCHES)
    x = _load_axis(geometry_ptr, axes_ptr, count, sites, 2, not SEARCHES)
    if SEARCHES:
        tl.store(out_ptr + taps * count + sites, sites, sites < count)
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
    """Writes a `Table`."""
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


class TableTile(NamedTuple):
    """The `sites` of a tile share its list of taps. Every convolution that reads the table has tiles this high."""

    sites: int


@TileChoice
def table_tile(target: Target) -> TableTile:
    # A CPU's dot skips absent rows by itself, and packs the weights once for each tile and tap.
    return TableTile(256 if target.is_cpu else 64)


@planned
def reader_keys(plan: Plan, axes: Spec, shape: Sequence[int], window: Window) -> Spec:
    """(taps, sites): the key of the position in a grid of `shape` that reads each site through each tap, or -1."""
    keys = plan.empty((window.taps, axes.shape[1]), torch.int64)
    _launch_readers(plan, keys, axes, _geometry(shape, window), window.taps, None)
    return keys


@planned
def find_own_neighbours(plan: Plan, axes: Spec, slots: Spec, shape: Sequence[int], window: Window) -> Spec:
    """For a centred window of stride 1. The taps after the centre mirror those before it, and need no search."""
    neighbours, centre = plan.empty((window.taps, axes.shape[1]), torch.int32), window.taps // 2
    plan.fill(neighbours[:centre], -1)
    _launch_readers(plan, neighbours, axes, _geometry(shape, window), centre, slots)
    return neighbours


def _launch_readers(plan: Plan, out: Spec, axes: Spec, numbers: list[int], taps: int, slots: Spec | None) -> None:
    tile, count, geometry = key_tile(plan.target), axes.shape[1], plan.empty((len(numbers),), torch.int64)
    plan.glue(Tensor.copy_, geometry, torch.tensor(numbers, device="cpu"))
    plan.launch(
        readers_kernel, (cdiv(count, tile.keys),),
        out_ptr=out, axes_ptr=axes, count=count, geometry_ptr=geometry, taps=taps,
        slots_ptr=slots, slot_count=0 if slots is None else len(slots),
        SEARCHES=slots is not None, WIDE=tile.wide_loads, BLOCK=tile.keys, num_warps=tile.num_warps,
    )  # fmt: skip


def _geometry(shape: Sequence[int], window: Window) -> list[int]:
    """For z, y and x: size, stride and padding. Then for each tap and axis: its offset's `divmod` by the stride."""
    axes = [(1, 1, 1, 0, 1), *zip(shape, *window, strict=True)][-3:]
    shifts = [[divmod(tap * dilation, stride) for tap in range(taps)] for _, taps, stride, _, dilation in axes]
    sizes = [number for size, _, stride, padding, _ in axes for number in (size, stride, padding)]
    return sizes + [number for z, y, x in itertools.product(*shifts) for number in (*z, *y, *x)]


@planned
def arrange(plan: Plan, neighbours: Spec) -> tuple[Spec, ...]:
    """The fields of a `Table`."""
    (taps, count), height = neighbours.shape, table_tile(plan.target).sites
    order, tiles = _order_by_mask(plan, neighbours), cdiv(count, height)
    sources, tile_taps, used = (
        plan.empty(shape, torch.int32) for shape in [(tiles, taps, height), (tiles, taps), (tiles,)]
    )
    plan.launch(
        arrange_kernel, (tiles,),
        sources_ptr=sources, taps_ptr=tile_taps, used_ptr=used, neighbours_ptr=neighbours, order_ptr=order,
        count=count, taps=taps, BLOCK=height, num_warps=2,
    )  # fmt: skip
    return sources, tile_taps, used, order


def _order_by_mask(plan: Plan, neighbours: Spec) -> Spec:
    taps, count = neighbours.shape
    padded = length_to_sort(count, neighbours)
    ranking, keys = plan.empty((taps,), torch.int64), plan.empty((padded,), torch.int32)
    plan.glue(_rank_taps, ranking, neighbours[:, :: 1 + count // _SAMPLED_SITES])
    plan.launch(
        mask_keys_kernel, (cdiv(padded, _KEY_BLOCK),),
        keys_ptr=keys, neighbours_ptr=neighbours, ranking_ptr=ranking, count=count, padded=padded, taps=taps,
        BLOCK=_KEY_BLOCK,
    )  # fmt: skip
    order = plan.empty((count,), torch.int32)
    plan.glue(lambda order, keys: order.copy_(keys.argsort(stable=True)[:count]), order, keys)
    return order


def _rank_taps(ranking: Tensor, sample: Tensor) -> None:
    """Sorting gathers the sites of the highest bits best, and rare taps would waste the most if they were scattered."""
    ranking.copy_((sample >= 0).sum(1).argsort(stable=True))
