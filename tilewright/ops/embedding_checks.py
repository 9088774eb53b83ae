"""The checks that `embedding` and `embedding_bag` share."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.ops.checks import as_int, device_mismatch, is_integer

ID_DTYPES = (torch.int64, torch.int32)


class IdError(IndexError, RuntimeError):
    """An id is outside its table. PyTorch raises either type, depending on the function and its options."""


def id_error(function: str, ids: torch.Tensor, rows: int) -> IdError:
    ids = ids.long()
    wrong = ids[(ids < 0) | (ids >= rows)]
    return IdError(f"{function}: id {int(wrong[0])} is out of range for a table of {rows} rows")


def check_companion(function: str, name: str, tensor: Any, weight: Any) -> None:
    for label, each in ((name, tensor), ("weight", weight)):
        if not isinstance(each, torch.Tensor):
            raise TypeError(f"{function}: {label} must be a Tensor, not {type(each).__name__}")
    if tensor.layout != (torch.jagged if tensor.is_nested else torch.strided):
        raise NotImplementedError(f"{function}: {name} must be a dense or jagged tensor")
    if tensor.device != weight.device:
        raise device_mismatch(function, "weight", weight, name, tensor)


def padding_row(function: str, padding_idx: int | None, rows: int, error: type[Exception]) -> int:
    """The row that gets no gradient, or -1."""
    if padding_idx is None:
        return -1
    if not is_integer(padding_idx):
        raise TypeError(f"{function}: padding_idx must be an int, not {type(padding_idx).__name__}")
    row = as_int(padding_idx)
    if row < -rows or (row > 0 and row >= rows):
        raise error(f"{function}: padding_idx must be within the table's {rows} rows, but got {row}")
    return row + rows if row < 0 else row


def check_gradient_options(function: str, by_frequency: bool, sparse: bool) -> None:
    """As in torch, only the backward pass refuses them."""
    if by_frequency and sparse:
        raise RuntimeError(f"{function}: scale_grad_by_freq is not supported with sparse gradients")
