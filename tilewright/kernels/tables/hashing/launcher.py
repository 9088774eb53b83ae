"""Launch the hash kernels. Keys are flat and contiguous."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.kernels.shared.hashing import key_tile
from tilewright.kernels.shared.sizes import cdiv
from tilewright.kernels.tables.hashing.kernels import bloom_kernel, find_kernel, initial_rows_kernel, insert_kernel
from tilewright.kernels.tables.hashing.tiles import initial_rows_tile
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.launch import launch


def find(
    slots: Tensor,
    keys: Tensor,
    absent: int,
    padding_key: int | None,
    usage: Tensor | None = None,
    occurrences: Tensor | None = None,
    step: int = 0,
) -> Tensor:
    tile, values, count = key_tile(target_of(keys)), torch.empty_like(keys), keys.numel()
    launch(
        find_kernel,
        (cdiv(count, tile.keys),),
        *(slots, slots.shape[0], keys, values, count, absent, padding_key or 0),
        *(usage, 0 if usage is None else usage.shape[0], occurrences, step, padding_key is not None),
        *(tile.wide_loads, tile.keys),
        num_warps=tile.num_warps,
    )
    return values


def insert(slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """`keys` and `values` have one stride. They may be the two columns of another table's slots."""
    tile, count = key_tile(target_of(keys)), keys.numel()
    launch(
        insert_kernel,
        (cdiv(count, tile.keys),),
        *(slots, slots.shape[0], keys, values, count, keys.stride(0), tile.keys),
        num_warps=tile.num_warps,
        debug=True,
        sanitize_overflow=False,
    )


def bloom_add(counters: Tensor, keys: Tensor, amounts: Tensor, hashes: int) -> Tensor:
    """The estimates come from a launch of their own, so they do not depend on the order of the keys."""
    tile, count, estimates = key_tile(target_of(keys)), keys.numel(), torch.empty_like(keys)
    for tensor, adds in ((amounts, True), (estimates, False)):
        arguments = (counters, counters.numel(), keys, tensor, count, hashes, adds, tile.keys)
        launch(bloom_kernel, (cdiv(count, tile.keys),), *arguments, num_warps=tile.num_warps)
    return estimates


def initial_rows(out: Tensor, keys: Tensor, seed: int, std: float) -> None:
    tile, (count, width) = initial_rows_tile(target_of(keys)), out.shape
    arguments = (out, keys, count, width, seed, std, tile.rows, tile.columns)
    launch(initial_rows_kernel, (cdiv(count, tile.rows),), *arguments, num_warps=tile.num_warps)
