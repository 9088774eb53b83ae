"""Work on many tensors in a launch: several dense ones, or one with a `layout`.

A slot is a tuple of tensors of one shape, such as a parameter, its gradient and its state. Slots are arguments, and
not a table in memory, so a launch copies nothing to the device and a CUDA graph can capture it.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from tilewright.kernels.shared import math
from tilewright.kernels.shared.strided import CPU_PROGRAM, map_geometry, map_tile
from tilewright.kernels.tiling.choice import tunable
from tilewright.kernels.tiling.sizes import cdiv, index_type
from tilewright.kernels.tiling.space import WARPS, Space, holds, powers
from tilewright.runtime.spec import Spec
from tilewright.runtime.targets import Target

Slot = tuple[Spec, ...]
# Added to each size. Triton would compile anew for every place in the tuple where a size is 1.
SIZE_BIAS = tl.constexpr(16)
_SPACE = Space(
    {"block": powers(64, 4096), "steps": powers(1, 1024), "slots": powers(4, 32)},
    lambda target, tile, problem: holds(target, tile.block, tile),
    {"num_warps": WARPS},
)


@triton.jit
def find_slot(slots, sizes, INDEX: tl.constexpr, SHARE: tl.constexpr):
    """Programs take the first slot in shares, then the second, and so on. `part` counts shares within the slot."""
    part = tl.program_id(0).to(INDEX)
    slot = tl.full((), 0, tl.int32)
    starts, size = slots[0], tl.cast(sizes[0], INDEX) - SIZE_BIAS
    for i in tl.static_range(1, len(slots)):
        parts = math.cdiv(size, SHARE)
        is_later = part >= parts
        part = tl.where(is_later, part - parts, part)
        slot = tl.where(is_later, i, slot)
        size = tl.where(is_later, tl.cast(sizes[i], INDEX) - SIZE_BIAS, size)
        chosen = ()
        for operand in tl.static_range(len(starts)):
            chosen += (tl.where(is_later, slots[i][operand], starts[operand]),)
        starts = chosen
    return starts, size, slot, part


class UpdateTile(NamedTuple):
    """A launch has room for `slots` parameters, and a program updates `steps` blocks of one."""

    slots: int
    block: int
    steps: int
    num_warps: int = 4


@tunable(_SPACE)
def update_tile(target: Target) -> UpdateTile:
    if target.is_cpu:
        # Up to five streams from memory stay busy only if each is visited every few cache lines.
        return UpdateTile(slots=8, block=64, steps=CPU_PROGRAM // 64)
    # Eight elements a thread make one 128-bit load of a 16-bit operand.
    return UpdateTile(slots=16, block=4 * target.warp_size * 8, steps=2)


class Batch(NamedTuple):
    """`members` are positions in the list of slots. `arguments` are those that all kernels over slots take."""

    members: list[int]
    capacity: int
    programs: int
    arguments: dict[str, Any]


def padded(items: list[Any], capacity: int) -> tuple[Any, ...]:
    """Filler keeps the number of arguments, and so the compiled kernel, the same. No program reaches it."""
    return tuple(items + items[-1:] * (capacity - len(items)))


def passes(tensors: Sequence[Tensor]) -> list[tuple[int, ...]]:
    """The positions of tensors that one plan may write: they are on one device, and none is there twice."""
    addresses, devices = list(map(Tensor.data_ptr, tensors)), list(map(Tensor.get_device, tensors))
    if len(set(addresses)) == len(tensors) and len(set(devices)) == 1:
        return [tuple(range(len(tensors)))]
    found: dict[tuple[int, int], list[int]] = {}
    listings: dict[int, int] = {}
    for position, (address, device) in enumerate(zip(addresses, devices, strict=True)):
        listings[address] = listing = listings.get(address, 0) + 1 if address else 1
        found.setdefault((listing, device), []).append(position)
    return [tuple(positions) for positions in found.values()]


def batches(target: Target, slots: Sequence[Slot], kinds: Sequence[Hashable] = ()) -> Iterator[Batch]:
    """As few launches as dtypes and layouts allow. Slots whose `kinds` differ never share one."""
    groups: dict[tuple[Any, ...], list[int]] = {}
    for number, slot in enumerate(slots):
        if not all(tensor.is_contiguous() for tensor in slot) and map_geometry(*slot).layout:
            yield _strided_batch(target, number, slot)
            continue
        # For a GPU, Triton compiles for each argument's divisibility by 16, and loads widely only if all slots have it.
        alignment = () if target.is_cpu else (slot[0].numel() % 16 == 0, *[tensor.is_aligned for tensor in slot])
        key = (alignment, kinds[number] if kinds else None, *[tensor.dtype for tensor in slot])
        groups.setdefault(key, []).append(number)
    tile = update_tile(target)
    for group in groups.values():
        for start in range(0, len(group), tile.slots):
            yield _dense_batch(tile, group[start : start + tile.slots], slots)


def _dense_batch(tile: UpdateTile, members: list[int], slots: Sequence[Slot]) -> Batch:
    chosen = [slots[number] for number in members]
    sizes = [slot[0].numel() for slot in chosen]
    arguments = dict(
        slots=padded(chosen, tile.slots),
        sizes=padded([size + SIZE_BIAS.value for size in sizes], tile.slots),
        layout=(),
        INDEX=index_type(chosen[sizes.index(max(sizes))][0]),
        BLOCK_ROWS=1,
        BLOCK_COLUMNS=tile.block,
        STEPS=tile.steps,
        num_warps=tile.num_warps,
    )
    return Batch(members, tile.slots, sum(cdiv(size, tile.block * tile.steps) for size in sizes), arguments)


def _strided_batch(target: Target, number: int, slot: Slot) -> Batch:
    geometry = map_geometry(*slot)
    tile = map_tile(target, geometry.columns, geometry.is_single_row, geometry.transposes, slot[0].itemsize)
    arguments = dict(slots=(slot,), sizes=(SIZE_BIAS.value,), layout=geometry.layout, INDEX=index_type(*slot))
    return Batch([number], 1, tile.programs(geometry), arguments | tile.options())
