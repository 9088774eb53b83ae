"""Moves rows between ranks. They travel as bytes, so one message carries several tensors of any dtypes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def swap_numbers(numbers: Sequence[Any], group: Any, device: torch.device) -> list[Any]:
    """Each rank gets its entry of `numbers`, an integer or a list of them. Returns the entry from each rank."""
    sent = torch.tensor(numbers, dtype=torch.int64, device=device)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    return received.tolist()


def swap_rows(tensors: Sequence[Tensor], sent: list[int], expected: list[int], group: Any) -> list[Tensor]:
    """Rank r gets the next `sent[r]` rows of each tensor. What arrives is in the order of the ranks."""
    widths = [math.prod(each.shape[1:]) * each.element_size() for each in tensors]
    parts = [_as_bytes(each).view(len(each), width) for each, width in zip(tensors, widths, strict=True)]
    message = torch.cat(parts, 1)
    received = message.new_empty(sum(expected), sum(widths))
    dist.all_to_all_single(received, message, expected, sent, group=group)
    results = [each.new_empty(len(received), *each.shape[1:]) for each in tensors]
    for result, part in zip(results, received.split(widths, 1), strict=True):
        _as_bytes(result).view(part.shape).copy_(part)
    return results


def gather_rows(tensors: Sequence[Tensor], group: Any) -> tuple[list[Tensor], list[int]]:
    """The rows of all ranks, and how many came from each."""
    ranks = dist.get_world_size(group)
    sent = [len(tensors[0])] * ranks
    expected = swap_numbers(sent, group, tensors[0].device)
    return swap_rows([torch.cat([each] * ranks) for each in tensors], sent, expected, group), expected


def _as_bytes(tensor: Tensor) -> Tensor:
    # With one element or none, a contiguous tensor may have any stride, which a view as bytes refuses.
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
