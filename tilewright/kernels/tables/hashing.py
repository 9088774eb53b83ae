"""A hash table, a counting Bloom filter, and the rows that keys start with.

`shared/hashing.py` describes the slots. Nothing is ever deleted: a table without some keys is built anew.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.shared import hashing, math
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import cdiv
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Scalar, Spec
from tilewright.runtime.targets import Target


@triton.jit
def _positions(count, BLOCK: tl.constexpr):
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return positions, positions < count


@triton.jit(do_not_specialize=["count", "absent", "padding_key", "step", "slot_count", "rows"])
def find_kernel(
    values_ptr, slots_ptr, slot_count: tl.int64, keys_ptr, count: tl.int64, absent: tl.int64, padding_key: tl.int64,
    usage_ptr, rows: tl.int64, occurrences_ptr, step: tl.int64,
    HAS_PADDING: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The padding key gives 0. With `usage_ptr`, a value is a row of two numbers: a count, and the latest step."""
    positions, inside = _positions(count, BLOCK)
    keys = tl.load(keys_ptr + positions, inside, other=0)
    wanted = inside
    if HAS_PADDING:
        wanted = inside & (keys != padding_key)
    values = hashing.probe(slots_ptr, slot_count, keys, wanted, WIDE)
    tl.store(values_ptr + positions, tl.where(wanted & (values == 0), absent, values), inside)
    if usage_ptr is not None:
        is_used = (values > 0) & (values < rows)
        occurrences = 1
        if occurrences_ptr is not None:
            occurrences = tl.load(occurrences_ptr + positions, inside, other=0)
        # On a CPU, an atomic waits out its cache miss alone. These loads take all the misses side by side.
        latest = tl.load(usage_ptr + 2 * tl.where(is_used, values, 0) + 1)
        tl.atomic_max(usage_ptr + 2 * values + 1, step, is_used & (latest < step), sem="relaxed")
        tl.atomic_add(usage_ptr + 2 * values, occurrences, is_used, sem="relaxed")


@triton.jit(do_not_specialize=["slot_count", "count", "stride"])
def insert_kernel(slots_ptr, slot_count: tl.int64, keys_ptr, values_ptr, count: tl.int64, stride, BLOCK: tl.constexpr):
    """The keys are distinct and absent, so a taken slot need not be read. A key with the value 0 is left out."""
    positions, inside = _positions(count, BLOCK)
    keys = tl.load(keys_ptr + positions * stride, inside, other=0)
    values = tl.load(values_ptr + positions * stride, inside, other=0)
    homes = hashing.home_slot(keys, slot_count)
    homeless = values != 0
    probes = tl.full((), 0, tl.int64)
    while (tl.max(homeless.to(tl.int32)) != 0) & (probes < slot_count):
        # Compare-and-swap takes no mask, so a lane that is done swaps 0 for 0.
        slots = (homes + tl.where(homeless, probes, 0)) & (slot_count - 1)
        empty = tl.zeros_like(values)
        before = tl.atomic_cas(slots_ptr + 2 * slots + 1, empty, tl.where(homeless, values, empty), sem="relaxed")
        tl.store(slots_ptr + 2 * slots, keys, homeless & (before == 0))
        homeless = homeless & (before != 0)
        probes += 1
    tl.device_assert(homeless == 0, "the hash table is full")


@triton.jit(do_not_specialize=["size", "count", "hashes"])
def bloom_kernel(
    counters_ptr, size, keys_ptr, amounts_ptr, count: tl.int64, hashes, ADDS: tl.constexpr, BLOCK: tl.constexpr
):
    """Adds each key's amount to its counters, or else sets the amount to the least of them."""
    positions, inside = _positions(count, BLOCK)
    state = hashing.mix(tl.load(keys_ptr + positions, inside, other=0).to(tl.uint64))
    if ADDS:
        amounts = tl.load(amounts_ptr + positions, inside, other=0).to(tl.int32)
    else:
        amounts = tl.full((BLOCK,), 2**31 - 1, tl.int32)
    for number in range(hashes):
        counters = counters_ptr + (hashing.draw(state, number) % tl.cast(size, tl.uint64)).to(tl.int64)
        if ADDS:
            tl.atomic_add(counters, amounts, inside, sem="relaxed")
        else:
            amounts = tl.minimum(amounts, tl.load(counters, inside, other=0))
    if not ADDS:
        tl.store(amounts_ptr + positions, amounts, inside)


@triton.jit(do_not_specialize=["count", "seed"])
def initial_rows_kernel(
    out_ptr,
    keys_ptr,
    count: tl.int64,
    width,
    seed: tl.int64,
    std: tl.float64,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    positions, inside = _positions(count, ROWS)
    keys = tl.load(keys_ptr + positions, inside, other=0).to(tl.uint64)
    state = hashing.mix(keys ^ hashing.draw(tl.cast(seed, tl.uint64), 0))
    for block in range(math.cdiv(width, COLUMNS)):
        columns = block * COLUMNS + tl.arange(0, COLUMNS)
        values = hashing.normal(state[:, None], columns[None, :].to(tl.int64)) * tl.full((), std, tl.float32)
        offsets = positions[:, None] * width + columns[None, :]
        tl.store(out_ptr + offsets, values, inside[:, None] & (columns < width)[None, :])


class RowTile(NamedTuple):
    rows: int
    columns: int
    num_warps: int = 4


@TileChoice
def initial_rows_tile(target: Target) -> RowTile:
    return RowTile(32, 16)


def find(
    plan: Plan,
    values: Spec,
    slots: Spec,
    keys: Spec,
    absent: int,
    padding_key: int | None,
    usage: Spec | None = None,
    occurrences: Spec | None = None,
    step: Scalar | int = 0,
) -> None:
    """All tensors are contiguous."""
    tile, count = hashing.key_tile(plan.target), keys.exact_numel()
    plan.launch(
        find_kernel, (cdiv(keys.numel(), tile.keys),),
        values_ptr=values, slots_ptr=slots, slot_count=len(slots), keys_ptr=keys, count=count, absent=absent,
        usage_ptr=usage, rows=0 if usage is None else len(usage), occurrences_ptr=occurrences, step=step,
        padding_key=padding_key or 0, HAS_PADDING=padding_key is not None,
        WIDE=tile.wide_loads, BLOCK=tile.keys, num_warps=tile.num_warps,
    )  # fmt: skip


def insert(plan: Plan, slots: Spec, keys: Spec, values: Spec, stride: int = 1) -> None:
    """`keys` and `values` are contiguous, or with a `stride` of 2, the columns of another table's slots."""
    tile, count = hashing.key_tile(plan.target), keys.exact_numel()
    plan.launch(
        insert_kernel, (cdiv(keys.numel(), tile.keys),),
        slots_ptr=slots, slot_count=len(slots), keys_ptr=keys, values_ptr=values, count=count, stride=stride,
        BLOCK=tile.keys, num_warps=tile.num_warps, debug=True, sanitize_overflow=False,
    )  # fmt: skip


def bloom_add(plan: Plan, estimates: Spec, counters: Spec, keys: Spec, amounts: Spec, hashes: int) -> None:
    """The estimates come from a launch of their own, so they do not depend on the order of the keys."""
    tile, count = hashing.key_tile(plan.target), keys.exact_numel()
    for tensor, adds in ((amounts, True), (estimates, False)):
        plan.launch(
            bloom_kernel, (cdiv(keys.numel(), tile.keys),),
            counters_ptr=counters, size=counters.numel(), keys_ptr=keys, amounts_ptr=tensor, count=count, hashes=hashes,
            ADDS=adds, BLOCK=tile.keys, num_warps=tile.num_warps,
        )  # fmt: skip


def initial_rows(plan: Plan, out: Spec, keys: Spec, seed: Scalar, std: Scalar) -> None:
    tile, count = initial_rows_tile(plan.target), keys.exact_numel()
    plan.launch(
        initial_rows_kernel, (cdiv(keys.numel(), tile.rows),),
        out_ptr=out, keys_ptr=keys, count=count, width=out.shape[1], seed=seed, std=std,
        ROWS=tile.rows, COLUMNS=tile.columns, num_warps=tile.num_warps,
    )  # fmt: skip
