"""The forms in which an export for serving keeps its rows."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.checkpoint.errors import CheckpointError
from tilewright.checkpoint.tables.rows import Allocate, Rows

ENCODINGS = (torch.float32, torch.float16, torch.bfloat16, torch.int8)
_LARGEST_CODE = 255
# After its codes, a row of 8 bits has two float32: the step between codes, and the value of the code 0.
SCALE_BYTES = 8


def encoded(name: str, rows: Rows, dtype: torch.dtype | None, allocate: Allocate) -> Rows:
    """A copy on the CPU, unless the rows have that dtype already."""
    if dtype in (None, rows.dtype):
        return rows
    count, width = rows.shape
    shape, stored = ((count, width + SCALE_BYTES), torch.uint8) if dtype == torch.int8 else (rows.shape, dtype)
    result = allocate(shape, stored)
    for slab in rows.slabs():
        values = rows.take(slab)
        result[slab] = _quantized(values.float()) if dtype == torch.int8 else values
        if not (fits := decoded(result[slab], torch.float32).isfinite().all(1)).all():
            key = int(rows.keys[slab][~fits][0])
            raise CheckpointError(f"In the table {name!r}, the row of the key {key} is not finite as {dtype}")
    return Rows.of(rows.keys, result)


def decoded(stored: Tensor, dtype: torch.dtype) -> Tensor:
    if stored.dtype != torch.uint8:
        return stored.to(dtype)
    step, lowest = stored[:, -SCALE_BYTES:].flatten().clone().view(torch.float32).view(-1, 2, 1).unbind(1)
    return torch.addcmul(lowest, stored[:, :-SCALE_BYTES].float(), step).to(dtype)


def _quantized(values: Tensor) -> Tensor:
    lowest, highest = values.aminmax(dim=1, keepdim=True)
    step = (highest - lowest) / _LARGEST_CODE
    codes = ((values - lowest) / step).nan_to_num_(0).round_().clamp_(0, _LARGEST_CODE)
    return torch.cat([codes.to(torch.uint8), torch.cat([step, lowest], 1).view(torch.uint8)], 1)
