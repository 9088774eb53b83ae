"""The distinct keys of many tables, found with a number of sorts and reads that does not depend on how many."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.shared.catalog import starts_of
from tilewright.kernels.shared.segments import length_to_sort
from tilewright.runtime.pages import new_matrices


class Distinct(NamedTuple):
    """Keys in the order of their groups, and ascending in each. `starts` has one more number: where the last ends."""

    keys: Tensor
    occurrences: Tensor
    groups: Tensor
    starts: list[int]

    def part(self, first: int, stop: int) -> Distinct:
        """Some consecutive groups."""
        if (first, stop) == (0, len(self.starts) - 1):
            return self
        own, starts = slice(self.starts[first], self.starts[stop]), self.starts[first : stop + 1]
        shifted = [start - starts[0] for start in starts]
        return Distinct(self.keys[own], self.occurrences[own], self.groups[own] - first, shifted)

    def spread(self, numbers: Sequence[int]) -> Tensor:
        """For each key, the number of its group."""
        return self.keys.new_tensor(numbers)[self.groups]

    def tally(self, flags: Tensor) -> list[int]:
        """For each group, how many of its keys are flagged."""
        return self.keys.new_zeros(len(self.starts) - 1).index_add_(0, self.groups, flags.long()).tolist()


def distinct_keys(
    keys: Tensor, groups: Tensor, count: int, occurrences: Tensor | None = None
) -> tuple[Distinct, Tensor]:
    """There are `count` groups. Also returns which of the distinct keys each given one is."""
    order = stable_order(keys)
    if count > 1:
        order = order[stable_order(groups[order].int())]
    keys, groups = keys[order], groups[order]
    is_first = torch.ones_like(keys, dtype=torch.bool)
    is_first[1:] = (keys[1:] != keys[:-1]) | (groups[1:] != groups[:-1])
    which, firsts = torch.empty_like(order).index_copy_(0, order, is_first.cumsum(0) - 1), is_first.nonzero().view(-1)
    seen = torch.zeros_like(firsts).index_add_(0, which, torch.ones_like(which) if occurrences is None else occurrences)
    keys, groups = keys[firsts], groups[firsts]
    return Distinct(keys, seen, groups, starts_of(torch.bincount(groups, minlength=count).tolist())), which


def stable_order(values: Tensor) -> Tensor:
    """The order that sorts flat integers, with equal ones left as they came."""
    if padding := length_to_sort(len(values), values) - len(values):
        return torch.cat([values, values.max().expand(padding)]).argsort(stable=True)[: len(values)]
    return values.argsort(stable=True)


def repeated(numbers: Sequence[int] | Sequence[Sequence[int]], counts: Sequence[int], like: Tensor) -> Tensor:
    """Each number, or row of them, as often as its count says."""
    values, repeats = (torch.tensor(each, dtype=torch.int64, device=like.device) for each in (numbers, counts))
    return values.repeat_interleave(repeats, dim=0, output_size=sum(counts))


def end_to_end(tensors: Sequence[Tensor]) -> Tensor:
    """A flat copy."""
    return torch.cat([each if each.ndim == 1 else each.reshape(-1) for each in tensors])


def parts_of(flat: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """Copies of consecutive runs, each as a matrix of one row.

    A sparse tensor must not be given views: torch resizes its parts in place, which would overwrite their neighbours.
    """
    parts = new_matrices([(1,)] * len(sizes), sizes, flat.dtype, flat.device)
    torch.split_with_sizes_copy(flat.unsqueeze(0), sizes, 1, out=parts)
    return parts


def floats_end_to_end(tensors: Sequence[Tensor]) -> Tensor:
    """They have one dtype, which autocast would refuse if it were the other of 16 bits. It leaves `out=` alone."""
    joined = tensors[0].new_empty(sum(map(Tensor.numel, tensors)))
    return torch.cat([each.reshape(-1) for each in tensors], out=joined)
