"""Check, sort and transpose the indices of sparse tensors. Nothing here touches a value."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

INDEX_DTYPES = (torch.int32, torch.int64)
LAYOUTS = (torch.sparse_coo, torch.sparse_csr)


class Rows(NamedTuple):
    """Contiguous CSR indices with sorted columns and no repeats. All dimensions but the last are stacked as rows."""

    crow: Tensor
    col: Tensor
    shape: tuple[int, ...]


class Merge(NamedTuple):
    """The stored entries, taken in `order`, make runs of `counts` that share a position."""

    order: Tensor
    counts: Tensor


def read_indices(where: str, tensor: Tensor) -> tuple[Rows, Merge | None]:
    """The checked indices of a COO or CSR tensor, and how to merge its entries if they are not coalesced."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{where} must be a sparse COO or CSR tensor, not {type(tensor).__name__}")
    if tensor.layout not in LAYOUTS:
        raise TypeError(f"{where} must be a sparse COO or CSR tensor, but its layout is {tensor.layout}")
    if tensor.dense_dim() or not tensor.dim():
        raise NotImplementedError(f"{where} must have at least one dimension, and only sparse ones")
    shape = tuple(tensor.shape)
    # A tensor made outside inference mode cannot give views of its indices inside it.
    with torch.inference_mode(tensor.is_inference()):
        if tensor.layout == torch.sparse_coo:
            return _read_coo(where, tensor._indices(), shape)
        return read_csr(where, *_stacked(where, tensor.crow_indices(), tensor.col_indices(), shape), shape)


def _read_coo(where: str, indices: Tensor, shape: tuple[int, ...]) -> tuple[Rows, Merge | None]:
    if indices.shape[1]:
        ends = torch.stack((indices.amin(1), indices.amax(1)), 1).tolist()
        for dim, ((low, high), size) in enumerate(zip(ends, shape, strict=True)):
            if low < 0 or high >= size:
                raise IndexError(f"{where} has the index {low if low < 0 else high} in dimension {dim} of size {size}")
    rows, col = indices[0] if len(shape) > 1 else torch.zeros_like(indices[0]), indices[-1]
    for dim in range(1, len(shape) - 1):
        rows = torch.add(indices[dim], rows, alpha=shape[dim])
    # The flag `is_coalesced` is the caller's claim, and often unset on indices that are in order.
    keys = torch.add(col, rows, alpha=shape[-1])
    if bool((keys[1:] > keys[:-1]).all()):
        return Rows(compress(rows, math.prod(shape[:-1]), col.dtype), col.contiguous(), shape), None
    return _merged(keys, shape, col.dtype)


def _stacked(where: str, crow: Tensor, col: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """The indices of a batched CSR tensor as those of one tall matrix."""
    if len(shape) == 2:
        return crow, col
    if crow.shape != (*shape[:-2], shape[-2] + 1) or col.shape[:-1] != shape[:-2]:
        raise ValueError(f"{where} has the shape {shape}, but indices of {tuple(crow.shape)} and {tuple(col.shape)}")
    matrices, each = math.prod(shape[:-2]), col.shape[-1]
    crow = crow.reshape(matrices, shape[-2] + 1)
    if bool(((crow[:, 0] != 0) | (crow[:, -1] != each)).any()):
        raise ValueError(f"{where}: the crow_indices of each matrix must rise from 0 to its {each} entries")
    if col.numel() >= 2**31:
        crow, col = crow.long(), col.long()
    starts = torch.arange(matrices, dtype=crow.dtype, device=crow.device)[:, None] * each
    return torch.cat((crow.new_zeros(1), (crow[:, 1:] + starts).flatten())), col.flatten()


def read_csr(where: str, crow: Tensor, col: Tensor, shape: tuple[int, ...]) -> tuple[Rows, Merge | None]:
    """`read_indices` for the indices of stacked rows."""
    if crow.dtype != col.dtype or col.dtype not in INDEX_DTYPES:
        raise TypeError(
            f"{where} must have indices that are both int32 or both int64, not {crow.dtype} and {col.dtype}"
        )
    if crow.device != col.device:
        raise RuntimeError(f"{where} has crow_indices on {crow.device} and col_indices on {col.device}")
    if crow.shape != (math.prod(shape[:-1]) + 1,) or col.dim() != 1:
        raise ValueError(
            f"{where} has the shape {shape}, and needs {math.prod(shape[:-1]) + 1} crow_indices and 1-D col_indices, "
            f"but they have the shapes {tuple(crow.shape)} and {tuple(col.shape)}"
        )
    rows = Rows(crow.contiguous(), col.contiguous(), shape)
    if int(crow[0]) != 0 or int(crow[-1]) != len(col) or bool((crow[1:] < crow[:-1]).any()):
        raise ValueError(f"{where}: crow_indices must start at 0, never fall, and end at the {len(col)} entries")
    outside = col[(col < 0) | (col >= shape[-1])]
    if len(outside):
        raise IndexError(f"{where} has the column {int(outside[0])}, but only {shape[-1]} columns")
    keys = positions(rows)
    return (rows, None) if bool((keys[1:] > keys[:-1]).all()) else _merged(keys, shape, col.dtype)


def _merged(keys: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Rows, Merge]:
    keys, order = keys.sort(stable=True)
    keys, counts = keys.unique_consecutive(return_counts=True)
    return from_positions(keys, shape, dtype), Merge(order, counts)


def from_positions(keys: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Rows:
    """The inverse of `positions`. The keys must be in range, sorted and distinct."""
    rows = keys // max(shape[-1], 1)
    return Rows(compress(rows, math.prod(shape[:-1]), dtype), (keys - rows * shape[-1]).to(dtype), shape)


def compress(rows: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """Where each of `count` rows starts among the sorted `rows`, and where the last one ends."""
    return torch._convert_indices_from_coo_to_csr(rows.contiguous(), count, out_int32=dtype == torch.int32)


def row_of_each(rows: Rows) -> Tensor:
    """The stacked row of each entry, as int64."""
    return torch._convert_indices_from_csr_to_coo(rows.crow, rows.col)[0]


def positions(rows: Rows) -> Tensor:
    """Where each entry lies in the flattened dense tensor, as int64."""
    return torch.add(rows.col, row_of_each(rows), alpha=rows.shape[-1])


def coordinates(rows: Rows) -> Tensor:
    """The indices of the COO form."""
    pairs = torch._convert_indices_from_csr_to_coo(rows.crow, rows.col)
    if len(rows.shape) <= 2:
        return pairs[2 - len(rows.shape) :]
    found, rest = [pairs[1]], pairs[0]
    for size in reversed(rows.shape[1:-1]):
        found.append(rest % max(size, 1))
        rest = rest // max(size, 1)
    return torch.stack([rest, *reversed(found)])


def unstacked(rows: Rows) -> tuple[Tensor, Tensor]:
    """The indices of torch's CSR form, which has a dimension for each batch dimension."""
    crow, col, shape = rows
    if len(shape) == 2:
        return crow, col
    if len(shape) < 2:
        raise ValueError("A CSR tensor needs at least two dimensions. Use layout=torch.sparse_coo")
    matrices, height = math.prod(shape[:-2]), shape[-2]
    each = len(col) // max(matrices, 1)
    windows = crow.as_strided((matrices, height + 1), (height, 1))
    local = windows - windows[:, :1]
    if bool((local[:, -1] != each).any()):
        raise ValueError("A batched CSR tensor needs as many entries in every matrix. Use layout=torch.sparse_coo")
    return local.reshape(*shape[:-2], height + 1), col.view(*shape[:-2], each)


def transposed(rows: Rows) -> tuple[Rows, Tensor]:
    """The indices with the last two dimensions swapped, and the entry that each of theirs comes from."""
    *batch, height, width = rows.shape
    count, dtype = math.prod(batch) * width, rows.col.dtype
    sources, targets = row_of_each(rows), rows.col
    if batch:
        matrices = sources // max(height, 1)
        sources, targets = sources - matrices * height, targets + matrices * width
    # Narrow keys sort faster.
    targets, order = (targets.int() if count < 2**31 else targets).sort(stable=True)
    col = sources.to(dtype).index_select(0, order)
    return Rows(compress(targets, count, dtype), col, (*batch, width, height)), order.to(dtype)
