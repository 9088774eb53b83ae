"""The bags of many tables in a launch, each reduced as embedding_bag.py would. See shared/catalog.py."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.kernels.shared import math
from tilewright.kernels.shared.catalog import (
    ASSERTING,
    Slices,
    find_entry,
    launch_over,
    read,
    starts_of,
    target_of,
    usual_width,
)
from tilewright.kernels.shared.gather import load_rows, lookup_tile
from tilewright.kernels.shared.gather_reduce import (
    Entries,
    Reduction,
    StackLayout,
    reduce_bags_kernel,
    reduce_pieces_kernel,
)
from tilewright.kernels.tables.embedding_bag import LOCATE_BLOCK, LONG_BAG, bag_tile, bags_of_block
from tilewright.kernels.tables.moves import Sources, layout_of
from tilewright.kernels.tiling.sizes import accumulator_dtype, cdiv


class ManyBags(NamedTuple):
    """Columns with an entry for each feature: its ids and their weights, and the offsets of its bags among them.

    `padding` is the id to skip, or -1. `sizes` is where each bag's count of other ids is kept.
    """

    ids: Slices
    weights: Slices | None
    id_count: list[int]
    offsets: Slices
    offset_count: list[int]
    bag_count: list[int]
    padding: list[int]
    sizes: Slices


class _Reducing(NamedTuple):
    """The results, and then the scratch of gather_reduce.py."""

    first_program: Any
    out: Any
    argmax: Any
    shares: Any
    first_bags: Any
    piece_values: Any
    piece_sizes: Any
    piece_argmax: Any
    piece_firsts: Any


@triton.jit
def reduce_many_kernel(
    catalog, C: tl.constexpr, TABLES: tl.constexpr, BAGS: tl.constexpr, MODE: tl.constexpr, TILE: tl.constexpr
):
    """Without `out`, this is the first of the two launches of gather_reduce.py."""
    entry, part = find_entry(catalog, C.first_program, tl.program_id(0))
    width, shares, bag_count = read(entry, TABLES.width), read(entry, C.shares), read(entry, BAGS.bag_count)
    layout = StackLayout(
        width, tl.full((), 0, tl.int64), read(entry, TABLES.row_stride), read(entry, TABLES.column_stride)
    )
    if BAGS.weights is not None:
        entries = Entries(read(entry, BAGS.ids), read(entry, BAGS.weights), None)
    else:
        entries = Entries(read(entry, BAGS.ids), None, None)
    values, sizes = read(entry, C.piece_values), read(entry, C.piece_sizes)
    if MODE == "max":
        pieces = Reduction(values, sizes, read(entry, C.piece_argmax), read(entry, C.piece_firsts))
    else:
        pieces = Reduction(values, sizes, None, None)
    table_ptr, table_rows, offsets_ptr = read(entry, TABLES.start), read(entry, TABLES.rows), read(entry, BAGS.offsets)
    offset_count, nnz, padding = read(entry, BAGS.offset_count), read(entry, BAGS.id_count), read(entry, BAGS.padding)
    first_bags_ptr, blocks = read(entry, C.first_bags), math.cdiv(width, TILE.columns)
    if C.out is None:
        if part < (shares + 1) * blocks:
            reduce_pieces_kernel(
                table_ptr, table_rows, layout, bag_count, offsets_ptr, offset_count, bag_count, entries, nnz, padding,
                first_bags_ptr, pieces, shares, MODE, TILE, None, tl.program_id(0) - part,
            )  # fmt: skip
    else:
        if MODE == "max":
            results = Reduction(read(entry, C.out), read(entry, BAGS.sizes), read(entry, C.argmax), None)
        else:
            results = Reduction(read(entry, C.out), read(entry, BAGS.sizes), None, None)
        if part < shares * blocks:
            reduce_bags_kernel(
                table_ptr, table_rows, layout, bag_count, offsets_ptr, offset_count, bag_count, entries, nnz, padding,
                first_bags_ptr, pieces, shares, results, None, 1.0, 0.0, True, MODE, TILE, None,
                tl.program_id(0) - part,
            )  # fmt: skip


def reduce_many(tables: Sources, bags: ManyBags, mode: str, out: Sequence[Tensor], argmax: Slices | None) -> None:
    """Each feature has at least one bag."""
    device, has_long_bags = out[0].device, sum(bags.id_count) >= LONG_BAG * sum(bags.bag_count)
    tile = bag_tile(target_of(device), usual_width(tables.width), has_long_bags)
    shares = [cdiv(number + ids, tile.share) for number, ids in zip(bags.bag_count, bags.id_count, strict=True)]
    by_share = starts_of([each + 1 for each in shares])
    by_element = starts_of([each * width for each, width in zip(shares, tables.width, strict=True)])

    def scratch(starts: list[int], dtype: torch.dtype) -> Slices:
        return Slices(torch.empty(starts[-1], dtype=dtype, device=device), starts)

    values, sizes = scratch(by_element, accumulator_dtype(out[0].dtype)), scratch(by_share, torch.int64)
    maxima = (scratch(by_element, torch.int32), scratch(by_share, torch.int32)) if mode == "max" else (None, None)
    shared = (shares, scratch(by_share, torch.int64), values, sizes, *maxima)
    blocks = [cdiv(width, tile.columns) for width in tables.width]
    for results, extra, launch_mode in (((None, None), 1, mode.replace("mean", "sum")), ((out, argmax), 0, mode)):
        programs = starts_of([(each + extra) * across for each, across in zip(shares, blocks, strict=True)])
        groups = {"C": _Reducing(programs, *results, *shared), "TABLES": tables, "BAGS": bags}
        launch_over(reduce_many_kernel, groups, device, MODE=launch_mode, TILE=tile, num_warps=tile.warps, **ASSERTING)


class _ByPosition(NamedTuple):
    """Each id's bag, and a number that is computed for it."""

    first_program: Any
    owners: Any
    out: Any


@triton.jit
def locate_many_kernel(catalog, C: tl.constexpr, BAGS: tl.constexpr, BLOCK: tl.constexpr):
    entry, part = find_entry(catalog, C.first_program, tl.program_id(0))
    positions = part * BLOCK + tl.arange(0, BLOCK)
    bags = bags_of_block(read(entry, BAGS.offsets), read(entry, BAGS.offset_count), part * BLOCK, BLOCK)
    present, is_in_bag = positions < read(entry, BAGS.id_count), bags < read(entry, BAGS.bag_count)
    tl.store(read(entry, C.owners) + positions, tl.where(is_in_bag, bags, -1), present)
    if C.out is not None:
        shares_ptr = read(entry, C.out)
        sizes = tl.maximum(tl.load(read(entry, BAGS.sizes) + bags, is_in_bag, 1), 1).to(shares_ptr.dtype.element_ty)
        tl.store(shares_ptr + positions, math.divide(tl.zeros_like(sizes) + 1, sizes), present)


def locate_many(bags: ManyBags, share_dtype: torch.dtype | None) -> tuple[Tensor, Tensor | None]:
    """For each id, its bag or -1. With a dtype, also its share of that bag's mean."""
    ids, starts = bags.ids
    owners, shares = torch.empty_like(ids), None if share_dtype is None else torch.empty_like(ids, dtype=share_dtype)
    programs = starts_of([cdiv(count, LOCATE_BLOCK) for count in bags.id_count])
    columns = _ByPosition(programs, Slices(owners, starts), None if shares is None else Slices(shares, starts))
    launch_over(locate_many_kernel, {"C": columns, "BAGS": bags}, ids.device, BLOCK=LOCATE_BLOCK)
    return owners, shares


@triton.jit
def weight_gradients_kernel(
    catalog, C: tl.constexpr, TABLES: tl.constexpr, GRADS: tl.constexpr, BAGS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr,
):  # fmt: skip
    entry, part = find_entry(catalog, C.first_program, tl.program_id(0))
    positions = part * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    present = positions < read(entry, BAGS.id_count)
    table_ptr, table_layout = read(entry, TABLES.start), layout_of(entry, TABLES)
    grad_ptr, grad_layout = read(entry, GRADS.start), layout_of(entry, GRADS)
    owners = tl.load(read(entry, C.owners) + positions, present, -1)
    ids = tl.load(read(entry, BAGS.ids) + positions, present, 0)
    is_used = (owners >= 0) & (ids != read(entry, BAGS.padding))
    total = math.widen(tl.zeros([BLOCK_ROWS], table_ptr.dtype.element_ty))
    for start in range(0, table_layout.width, BLOCK_COLUMNS):
        columns = start + tl.arange(0, BLOCK_COLUMNS).to(tl.int64)
        grad = math.widen(load_rows(grad_ptr, grad_layout, owners, is_used, columns))
        total += tl.sum(math.widen(load_rows(table_ptr, table_layout, ids, is_used, columns)) * grad, 1)
    tl.store(read(entry, C.out) + positions, total, present)


def weight_gradients(tables: Sources, grads: Sources, bags: ManyBags, owners: Tensor, out: Sequence[Tensor]) -> None:
    """Of the ids' weights. The forward pass has checked the ids."""
    tile = lookup_tile(target_of(owners.device), usual_width(tables.width))
    programs = starts_of([cdiv(count, tile.rows) for count in bags.id_count])
    columns = _ByPosition(programs, Slices(owners, bags.ids.starts), out)
    launch_over(
        weight_gradients_kernel, {"C": columns, "TABLES": tables, "GRADS": grads, "BAGS": bags}, owners.device,
        BLOCK_ROWS=tile.rows, BLOCK_COLUMNS=tile.columns, num_warps=tile.warps,
    )  # fmt: skip
