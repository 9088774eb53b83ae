"""Search, count and admit the keys of many hash tables in a launch. shared/catalog.py says what a column is.

In each function, the tables' keys lie end to end in one tensor, and so does all that there is one of for each key.
`starts` says where each table's begin, and where the last one's end. Rows 0 and 1 of a table belong to no key.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.kernels.shared import hashing, math
from tilewright.kernels.shared.catalog import (
    ASSERTING,
    Extents,
    find_entry,
    launch_over,
    read,
    sizes_of,
    starts_of,
    target_of,
)
from tilewright.kernels.tiling.choice import TileChoice
from tilewright.kernels.tiling.sizes import cdiv
from tilewright.runtime.targets import Target

# The last of a table's reserved rows.
UNKNOWN_ROW = tl.constexpr(1)


class Keys(NamedTuple):
    """The columns of all kernels here. Those that a kernel has no use for are None."""

    first_program: Any
    first_key: Any
    count: Any
    keys: Any
    rows: Any = None
    amounts: Any = None
    totals: Any = None
    step: Any = None
    padding_key: Any = None
    has_padding: Any = None
    # Of a directory.
    slots: Any = None
    slot_count: Any = None
    usage: Any = None
    row_keys: Any = None
    # Of a Bloom filter.
    counters: Any = None
    size: Any = None
    hashes: Any = None
    # Of a table's rows.
    weight: Any = None
    width: Any = None
    seed: Any = None
    std: Any = None


@triton.jit
def _keys_of_program(catalog, C: tl.constexpr, BLOCK: tl.constexpr):
    entry, part = find_entry(catalog, C.first_program, tl.program_id(0))
    own = part * BLOCK + tl.arange(0, BLOCK)
    positions, inside = read(entry, C.first_key) + own, own < read(entry, C.count)
    return entry, positions, inside, tl.load(read(entry, C.keys) + positions, inside, other=0)


@triton.jit
def search_kernel(catalog, C: tl.constexpr, WIDE: tl.constexpr, BLOCK: tl.constexpr):
    """A row of `usage` is two numbers: a count, and the latest step."""
    entry, positions, inside, keys = _keys_of_program(catalog, C, BLOCK)
    wanted = inside
    if C.padding_key is not None:
        wanted &= (keys != read(entry, C.padding_key)) | (tl.zeros_like(keys) + read(entry, C.has_padding) == 0)
    rows = hashing.probe(read(entry, C.slots), read(entry, C.slot_count), keys, wanted, WIDE)
    is_found = rows != 0
    tl.store(read(entry, C.rows) + positions, tl.where(wanted & ~is_found, UNKNOWN_ROW, rows), inside)
    if C.usage is not None:
        usage_ptrs, step, amounts = read(entry, C.usage) + 2 * rows, read(entry, C.step), 1
        if C.amounts is not None:
            amounts = tl.load(read(entry, C.amounts) + positions, inside, other=0)
        # On a CPU, an atomic waits out its cache miss alone. These loads take all the misses side by side.
        latest = tl.load(usage_ptrs + 1)
        tl.atomic_max(usage_ptrs + 1, step, is_found & (latest < step), sem="relaxed")
        before = tl.atomic_add(usage_ptrs, amounts, is_found, sem="relaxed")
        if C.totals is not None:
            tl.store(read(entry, C.totals) + positions, tl.where(is_found, before, 0) + amounts, inside)


@triton.jit
def enter_kernel(catalog, C: tl.constexpr, BLOCK: tl.constexpr):
    entry, positions, inside, keys = _keys_of_program(catalog, C, BLOCK)
    rows = tl.load(read(entry, C.rows) + positions, inside, other=0)
    enters, usage_ptrs = rows > UNKNOWN_ROW, read(entry, C.usage) + 2 * rows
    tl.store(read(entry, C.row_keys) + rows, keys, enters)
    tl.store(usage_ptrs, tl.load(read(entry, C.amounts) + positions, enters, other=0), enters)
    tl.store(usage_ptrs + 1, tl.zeros_like(rows) + read(entry, C.step), enters)
    hashing.claim(read(entry, C.slots), read(entry, C.slot_count), keys, tl.where(enters, rows, 0))


@triton.jit
def bloom_kernel(catalog, C: tl.constexpr, BLOCK: tl.constexpr):
    """Adds each key's amount to its counters, or else sets its total to the least of them."""
    entry, positions, inside, keys = _keys_of_program(catalog, C, BLOCK)
    state, size = hashing.mix(keys.to(tl.uint64)), read(entry, C.size).to(tl.uint64)
    if C.amounts is not None:
        amounts = tl.load(read(entry, C.amounts) + positions, inside, other=0).to(tl.int32)
    else:
        amounts = tl.full((BLOCK,), 2**31 - 1, tl.int32)
    for number in range(read(entry, C.hashes)):
        counters = read(entry, C.counters) + (hashing.draw(state, number) % size).to(tl.int64)
        if C.amounts is not None:
            tl.atomic_add(counters, amounts, inside, sem="relaxed")
        else:
            amounts = tl.minimum(amounts, tl.load(counters, inside, other=0))
    if C.totals is not None:
        tl.store(read(entry, C.totals) + positions, amounts, inside)


@triton.jit
def first_rows_kernel(catalog, C: tl.constexpr, BLOCK: tl.constexpr, COLUMNS: tl.constexpr):
    entry, positions, inside, keys = _keys_of_program(catalog, C, BLOCK)
    rows, width = tl.load(read(entry, C.rows) + positions, inside, other=0), read(entry, C.width)
    state = hashing.mix(keys.to(tl.uint64) ^ hashing.draw(read(entry, C.seed).to(tl.uint64), 0))
    row_ptrs, std = read(entry, C.weight) + rows[:, None] * width, read(entry, C.std).to(tl.float32)
    for block in range(math.cdiv(width, COLUMNS)):
        columns = block * COLUMNS + tl.arange(0, COLUMNS)
        values = hashing.normal(state[:, None], columns[None, :].to(tl.int64)) * std
        tl.store(row_ptrs + columns[None, :], values, (rows > UNKNOWN_ROW)[:, None] & (columns < width)[None, :])


class RowTile(NamedTuple):
    rows: int
    columns: int
    num_warps: int = 4


@TileChoice
def first_rows_tile(target: Target) -> RowTile:
    return RowTile(32, 16)


def _spans(starts: Sequence[int]) -> list[tuple[int, int]]:
    return list(zip(starts, sizes_of(starts), strict=False))


def _launch(kernel: Any, keys: Tensor, spans: Sequence[tuple[int, int]], columns: Any, **constants: Any) -> None:
    tile = hashing.key_tile(target_of(keys.device))
    constants = {"BLOCK": tile.keys, "num_warps": tile.num_warps} | constants
    (starts, counts), block = zip(*spans, strict=True), constants["BLOCK"]
    programs = starts_of([cdiv(count, block) for count in counts])
    launch_over(kernel, {"C": Keys(programs, starts, counts, keys, **columns)}, keys.device, **constants)


def _slots(directories: Sequence[Any]) -> dict[str, Any]:
    slots = [each.slots for each in directories]
    return {"slots": slots, "slot_count": [each.shape[0] for each in slots]}


def search(
    directories: Sequence[Any],
    keys: Tensor,
    starts: Sequence[int],
    padding_keys: Sequence[int | None] = (),
    steps: Sequence[int] | None = None,
    amounts: Tensor | None = None,
    totals: Tensor | None = None,
) -> Tensor:
    """The row of each key. With `steps`, a key that has one is counted, by its amount or else by 1.

    `totals` gets the counts of distinct keys afterwards, or the amounts of those without a row.
    """
    rows = torch.empty_like(keys)
    columns = {"rows": rows, **_slots(directories)}
    if padding_keys.count(None) < len(padding_keys):
        columns["padding_key"] = [each or 0 for each in padding_keys]
        columns["has_padding"] = [int(each is not None) for each in padding_keys]
    if steps is not None:
        columns |= {"usage": [each.usage for each in directories], "step": steps, "amounts": amounts, "totals": totals}
    _launch(search_kernel, keys, _spans(starts), columns, WIDE=hashing.key_tile(target_of(keys.device)).wide_loads)
    return rows


def enter(
    directories: Sequence[Any], keys: Tensor, starts: Sequence[int], rows: Tensor, counts: Tensor, steps: Sequence[int]
) -> None:
    """Gives distinct keys their rows and counts. A key is absent or has that row, so this can be repeated."""
    columns: dict[str, Any] = {
        "usage": [each.usage for each in directories],
        "row_keys": [each.keys for each in directories],
    }
    columns |= {"rows": rows, "amounts": counts, "step": steps, **_slots(directories)}
    _launch(enter_kernel, keys, _spans(starts), columns, **ASSERTING)


def bloom_add(
    counters: Sequence[Tensor], hashes: Sequence[int], keys: Tensor, starts: Sequence[int], amounts: Tensor
) -> Tensor:
    """The estimates come from a launch of their own, so they do not depend on the order of the keys."""
    filters = {"counters": counters, "size": [each.shape[0] for each in counters], "hashes": hashes}
    _launch(bloom_kernel, keys, _spans(starts), filters | {"amounts": amounts})
    _launch(bloom_kernel, keys, _spans(starts), filters | {"totals": (estimates := torch.empty_like(keys))})
    return estimates


def draw_first_rows(
    weights: Sequence[Tensor], seeds: Sequence[int], stds: Sequence[float], keys: Tensor,
    spans: Sequence[tuple[int, int]], rows: Tensor,
) -> None:  # fmt: skip
    """Into these rows of contiguous weights of one dtype. A span is where a table's keys start, and their number."""
    tile, widths = first_rows_tile(target_of(keys.device)), Extents([each.shape[1] for each in weights])
    columns = {"rows": rows, "weight": weights, "width": widths, "seed": seeds, "std": stds}
    _launch(first_rows_kernel, keys, spans, columns, BLOCK=tile.rows, COLUMNS=tile.columns, num_warps=tile.num_warps)
