"""Check, sort and transpose the indices of sparse tensors. Nothing here touches a value."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.sparse.indices import inspect_indices
from tilewright.runtime.pages import in_huge_pages
from tilewright.runtime.torch_private import offsets_to_coordinates, rows_to_offsets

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
    rows, col = indices[0] if len(shape) > 1 else torch.zeros_like(indices[0]), indices[-1].contiguous()
    if len(shape) > 2:
        # Once stacked, a row beyond its matrix would pass for one of the next.
        check_coordinates(where, indices[:-1], shape)
        for dim in range(1, len(shape) - 1):
            rows = torch.add(indices[dim], rows, alpha=shape[dim])
    # The flag `is_coalesced` is the caller's claim, and often unset on indices that are in order.
    faults = inspect_indices(rows.contiguous(), col, math.prod(shape[:-1]), shape[-1], compressed=False)
    if faults.rows or faults.columns:
        check_coordinates(where, indices, shape)
    if faults.disorder:
        return _merged(torch.add(col, rows, alpha=shape[-1]), shape, col.dtype)
    return Rows(compress(rows, math.prod(shape[:-1]), col.dtype), col, shape), None


def check_coordinates(where: str, indices: Tensor, shape: tuple[int, ...]) -> None:
    ends = torch.stack((indices.amin(1), indices.amax(1)), 1).tolist() if indices.numel() else []
    for dim, (low, high) in enumerate(ends):
        if low < 0 or high >= shape[dim]:
            bad = low if low < 0 else high
            raise IndexError(f"{where} has the index {bad} in dimension {dim}, whose size is {shape[dim]}")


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
    faults = inspect_indices(rows.crow, rows.col, len(crow) - 1, shape[-1], compressed=True)
    if faults.rows:
        raise ValueError(f"{where}: crow_indices must start at 0, never fall, and end at the {len(col)} entries")
    if faults.columns:
        bad = int(col[(col < 0) | (col >= shape[-1])][0])
        raise IndexError(f"{where} has the column {bad}, but only {shape[-1]} columns")
    return _merged(positions(rows), shape, col.dtype) if faults.disorder else (rows, None)


def stored_rows(tensor: Tensor) -> Rows | None:
    """A 2-D CSR tensor's own indices if its offsets are right. Its columns may be out of range, or in any order."""
    if tensor.layout != torch.sparse_csr or tensor.dim() != 2:
        return None
    with torch.inference_mode(tensor.is_inference()):
        crow, col = tensor.crow_indices(), tensor.col_indices()
    if crow.dtype != col.dtype or col.dtype not in INDEX_DTYPES or crow.shape != (len(tensor) + 1,) or col.dim() != 1:
        return None
    if int(crow[0]) != 0 or int(crow[-1]) != len(col) or bool((crow[1:] < crow[:-1]).any()):
        return None
    return Rows(crow.contiguous(), col.contiguous(), tuple(tensor.shape))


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
    return rows_to_offsets(rows.contiguous(), count, out_int32=dtype == torch.int32)


def row_of_each(rows: Rows) -> Tensor:
    """The stacked row of each entry, as int64."""
    return offsets_to_coordinates(rows.crow, rows.col)[0]


def positions(rows: Rows) -> Tensor:
    """Where each entry lies in the flattened dense tensor, as int64."""
    return torch.add(rows.col, row_of_each(rows), alpha=rows.shape[-1])


def coordinates(rows: Rows) -> Tensor:
    """The indices of the COO form."""
    pairs = rows.col.new_empty((2, len(rows.col)), dtype=torch.int64)
    offsets_to_coordinates(rows.crow, rows.col, out=in_huge_pages(pairs))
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


def lines_along(rows: Rows, dim: int) -> tuple[Tensor, Tensor]:
    """The CSR offsets that the entries would have if `dim` came last, and their order then. Dynamo traces this."""
    inner = math.prod(rows.shape[dim + 1 :])
    keys = traced_positions(rows)
    lines, order = (keys // max(rows.shape[dim] * inner, 1) * inner + keys % max(inner, 1)).sort(stable=True)
    count = math.prod(rows.shape[:dim]) * inner
    return torch.searchsorted(lines, torch.arange(count + 1, device=lines.device)), order


def broadcast(rows: Rows, batch: tuple[int, ...]) -> Rows:
    """The indices with their matrices repeated to fill these batch dimensions. Dynamo traces this."""
    crow, col, shape = rows
    sources = torch.arange(crow.shape[0] - 1, device=crow.device).view(shape[:-1]).expand(*batch, -1).flatten()
    nnz = col.shape[0] * (math.prod(batch) // max(math.prod(shape[:-2]), 1))
    starts = crow[sources]
    new_crow = torch.nn.functional.pad((crow[sources + 1] - starts).cumsum(0), (1, 0))
    entries = (starts - new_crow[:-1])[_owners(new_crow, nnz)] + torch.arange(nnz, device=crow.device)
    dtype = col.dtype if nnz < 2**31 else torch.int64
    return Rows(new_crow.to(dtype), col[entries].to(dtype), (*batch, *shape[-2:]))


def traced_positions(rows: Rows) -> Tensor:
    """A slower `positions` that Dynamo traces."""
    return _owners(rows.crow, rows.col.shape[0]) * rows.shape[-1] + rows.col


def _owners(crow: Tensor, nnz: int) -> Tensor:
    return torch.searchsorted(crow, torch.arange(nnz, dtype=crow.dtype, device=crow.device), right=True) - 1
