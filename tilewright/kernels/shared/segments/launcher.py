"""Sort ids into segments, and sum the rows of each. Nothing is read back to the host."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.shared.segments import kernels
from tilewright.kernels.shared.segments.tiles import ID_BLOCK, segment_tile
from tilewright.kernels.shared.sizes import accumulator_dtype, cdiv
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.launch import launch

_WINDOW: int = kernels.WINDOW.value
_SHORTEST_PIECE_BITS = 7
# On a CPU, torch sorts this many integers by radix, which is so much faster that it pays to pad a quarter as many.
_RADIX_SORT_SIZE = 32768


class Segments(NamedTuple):
    """How to launch a kernel that calls `sum_segments`.

    `arguments` are its leading ones: `segments`, `addends`, `width`, `BLOCK_ROWS`, `BLOCK_COLUMNS`, `STEPS`, `AHEAD`.
    `segments` holds the sorted ids, where each segment starts, their number, the sums of pieces, and the base-2
    logarithm of a piece's length. `addends` holds each sorted id's position, the values and their two strides, and the
    optional source row and scale of each position.
    """

    programs: int
    arguments: tuple[Any, ...]
    num_warps: int


def sort_into_segments(
    ids: Tensor,
    values: Tensor,
    table_rows: int,
    *,
    skipped_id: int | None = None,
    sources: Tensor | None = None,
    scales: Tensor | None = None,
) -> Segments:
    """See `sum_rows_by_id`. There must be at least one id and one column."""
    keys, order = _sort_keys(ids, table_rows, skipped_id).sort(stable=True)
    # The last segment is that of the unused ids, so its number counts the others.
    numbers = torch.empty_like(order)
    numbers[:1].zero_()
    torch.cumsum(keys[1:] != keys[:-1], 0, out=numbers[1:])
    count, width = len(ids), values.shape[1]
    starts = torch.empty_like(order)
    launch(kernels.segment_starts_kernel, (cdiv(count + 1, ID_BLOCK),), starts, numbers, count + 1, ID_BLOCK)

    # Pieces of about the root of the count keep both their own sums and the sum over them short.
    piece_bits = max(_SHORTEST_PIECE_BITS, count.bit_length() // 2)
    windows = count // _WINDOW
    pieces = values.new_empty((max(windows, 1), width), dtype=accumulator_dtype(values.dtype))
    segments = (keys, starts, numbers[count : count + 1].clone(), pieces, piece_bits)
    sources, scales = (None if each is None else each.contiguous() for each in (sources, scales))
    addends = (order, values, *values.stride(), sources, scales)
    tile = segment_tile(target_of(values), width)
    blocks = cdiv(width, tile.columns)
    launch(
        kernels.sum_pieces_kernel,
        (windows * blocks,),
        segments,
        addends,
        width,
        numbers,
        tile.piece_rows,
        tile.columns,
        num_warps=tile.num_warps,
    )
    shares = cdiv(min(count, table_rows), tile.rows * tile.steps)
    arguments = (segments, addends, width, tile.rows, tile.columns, tile.steps, tile.ahead)
    return Segments(shares * blocks, arguments, tile.num_warps)


def length_to_sort(count: int, like: Tensor) -> int:
    """To how many `count` integers should be padded before they are sorted on the device of `like`."""
    return max(count, _RADIX_SORT_SIZE) if like.is_cpu and count >= _RADIX_SORT_SIZE // 4 else count


def _sort_keys(ids: Tensor, table_rows: int, skipped_id: int | None) -> Tensor:
    """The checked ids, in the narrowest type that sorts quickly, and after them at least one that is unused."""
    count = len(ids)
    padded = length_to_sort(count + 1, ids)
    keys = ids.new_empty(padded, dtype=torch.int32 if table_rows < 2**31 else torch.int64)
    try:
        launch(
            kernels.sort_keys_kernel,
            (cdiv(padded, ID_BLOCK),),
            keys,
            ids,
            ids.stride(0),
            count,
            padded,
            table_rows,
            0 if skipped_id is None else skipped_id,
            skipped_id is not None,
            ID_BLOCK,
            debug=True,
            sanitize_overflow=False,
        )
    except KernelAssertionError:
        bad = next(each for each in ids.tolist() if each != skipped_id and not 0 <= each < table_rows)
        raise IndexError(f"id {bad} is out of range for a table of {table_rows} rows") from None
    return keys


def sum_rows_by_id(
    ids: Tensor,
    values: Tensor,
    table_rows: int,
    *,
    skipped_id: int | None = None,
    sources: Tensor | None = None,
    scales: Tensor | None = None,
    average: bool = False,
) -> Tensor:
    """A table of zeros, in the dtype of `values`, to whose row `ids[i]` is added `values[sources[i]] * scales[i]`.

    `ids` is 1-D, int32 or int64, and is checked against `table_rows`. `values` is 2-D with any strides. Without
    `sources`, position i takes row i; sources are trusted. `skipped_id` may lie outside the table, and the source and
    scale of its positions are never read. `average` divides each row by the number of times that its id occurs.
    """
    table = values.new_zeros((table_rows, values.shape[1]))
    if len(ids) and values.shape[1]:
        found = sort_into_segments(ids, values, table_rows, skipped_id=skipped_id, sources=sources, scales=scales)
        launch(kernels.sum_by_id_kernel, (found.programs,), *found.arguments, table, average, num_warps=found.num_warps)
    return table
