"""One hash table, whose slots `shared/hashing.py` describes. To lose keys, it is built anew."""

import triton
import triton.language as tl

from tilewright.kernels.shared import hashing
from tilewright.kernels.tiling.sizes import cdiv
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec


@triton.jit
def _positions(count, BLOCK: tl.constexpr):
    positions = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    return positions, positions < count


@triton.jit(do_not_specialize=["count", "absent", "padding_key", "slot_count"])
def find_kernel(
    values_ptr, slots_ptr, slot_count: tl.int64, keys_ptr, count: tl.int64, absent: tl.int64, padding_key: tl.int64,
    HAS_PADDING: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The padding key gives 0."""
    positions, inside = _positions(count, BLOCK)
    keys = tl.load(keys_ptr + positions, inside, other=0)
    wanted = inside
    if HAS_PADDING:
        wanted = inside & (keys != padding_key)
    values = hashing.probe(slots_ptr, slot_count, keys, wanted, WIDE)
    tl.store(values_ptr + positions, tl.where(wanted & (values == 0), absent, values), inside)


@triton.jit(do_not_specialize=["slot_count", "count", "stride"])
def insert_kernel(slots_ptr, slot_count: tl.int64, keys_ptr, values_ptr, count: tl.int64, stride, BLOCK: tl.constexpr):
    positions, inside = _positions(count, BLOCK)
    keys = tl.load(keys_ptr + positions * stride, inside, other=0)
    hashing.claim(slots_ptr, slot_count, keys, tl.load(values_ptr + positions * stride, inside, other=0))


def find(plan: Plan, values: Spec, slots: Spec, keys: Spec, absent: int, padding_key: int | None) -> None:
    """All tensors are contiguous."""
    tile, count = hashing.key_tile(plan.target), keys.exact_numel()
    plan.launch(
        find_kernel, (cdiv(keys.numel(), tile.keys),),
        values_ptr=values, slots_ptr=slots, slot_count=len(slots), keys_ptr=keys, count=count, absent=absent,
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
