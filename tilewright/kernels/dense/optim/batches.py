"""Sort parameters into as few launches as their devices, dtypes and layouts allow."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.kernels.dense.optim.kernels import SIZE_BIAS
from tilewright.kernels.dense.optim.tiles import update_tile
from tilewright.kernels.shared.sizes import cdiv, index_type
from tilewright.kernels.shared.strided import MapGeometry, map_geometry, map_tile
from tilewright.kernels.unplanned import target_of

# A parameter, its gradient and its state, all of one shape.
Slot = tuple[torch.Tensor, ...]
_SIZE_BIAS: int = SIZE_BIAS.value


class Batch(NamedTuple):
    """`members` are positions in the list of slots, and `arguments` the leading ones of an optimizer kernel."""

    members: list[int]
    capacity: int
    programs: int
    arguments: tuple[Any, ...]
    num_warps: int


def padded(items: list[Any], capacity: int) -> tuple[Any, ...]:
    """Filler keeps the number of arguments, and so the compiled kernel, the same. No program reaches it."""
    return tuple(items + items[-1:] * (capacity - len(items)))


def batches(slots: Sequence[Slot], kinds: Sequence[Hashable] = ()) -> Iterator[Batch]:
    """Slots whose `kinds` differ never share a launch."""
    groups: dict[tuple[Any, ...], list[int]] = {}
    listings: dict[int, int] = {}
    for number, slot in enumerate(slots):
        param = slot[0]
        if not all(map(torch.Tensor.is_contiguous, slot)):
            geometry = map_geometry(*slot)
            if geometry.layout:
                yield _strided_batch(number, slot, geometry)
                continue
        # A parameter that is listed twice is updated twice, one launch after the other.
        address = param.data_ptr()
        listings[address] = listing = listings.get(address, 0) + 1 if address else 1
        alignment = () if param.is_cpu and target_of(param).is_cpu else _alignment(slot)
        key = (listing, param.device, alignment, kinds[number] if kinds else None, *[tensor.dtype for tensor in slot])
        groups.setdefault(key, []).append(number)
    for members in groups.values():
        yield from _dense_batches(members, slots)


def _alignment(slot: Slot) -> tuple[bool, ...]:
    """For a GPU, Triton compiles for each argument's divisibility by 16, and loads widely only if all slots have it."""
    return (slot[0].numel() % 16 == 0, *[tensor.data_ptr() % 16 == 0 for tensor in slot])


def _dense_batches(group: list[int], slots: Sequence[Slot]) -> Iterator[Batch]:
    tile = update_tile(target_of(slots[group[0]][0]))
    share = tile.block * tile.steps
    for start in range(0, len(group), tile.slots):
        members = group[start : start + tile.slots]
        chosen = [slots[number] for number in members]
        sizes = [slot[0].numel() for slot in chosen]
        index = index_type(chosen[sizes.index(max(sizes))][0])
        biased = padded([size + _SIZE_BIAS for size in sizes], tile.slots)
        arguments = (padded(chosen, tile.slots), biased, (), index, 1, tile.block, tile.steps)
        yield Batch(members, tile.slots, sum([cdiv(size, share) for size in sizes]), arguments, tile.num_warps)


def _strided_batch(number: int, slot: Slot, geometry: MapGeometry) -> Batch:
    tile = map_tile(target_of(slot[0]), geometry.columns, geometry.is_single_row, geometry.transposes, slot[0].itemsize)
    arguments = ((slot,), (_SIZE_BIAS,), geometry.layout, index_type(*slot), tile.rows, tile.columns, tile.steps)
    return Batch([number], 1, cdiv(geometry.tiles(tile.rows, tile.columns), tile.steps), arguments, tile.num_warps)
