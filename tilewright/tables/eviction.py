"""Which keys must leave a table."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.tables.directory import COUNT, LAST_USED, Directory
from tilewright.tables.settings import checked_integer, checked_size


@dataclass(frozen=True)
class Limits:
    steps_to_live: int | None = None
    min_norm: float | None = None
    max_keys: int | None = None

    def __post_init__(self) -> None:
        if self.steps_to_live is not None:
            checked_integer("steps_to_live", self.steps_to_live, 1)
        if self.min_norm is not None:
            checked_size("min_norm", self.min_norm)
        if self.max_keys is not None:
            checked_integer("max_keys", self.max_keys, 0)

    def over(self, defaults: Limits) -> Limits:
        return Limits(**vars(defaults) | {name: value for name, value in vars(self).items() if value is not None})


def idle_or_small(directory: Directory, weight: Tensor, rows: Tensor, steps: int, limits: Limits) -> Tensor:
    """A flag for each of `rows`."""
    leaves = torch.zeros_like(rows, dtype=torch.bool)
    if limits.steps_to_live is not None:
        leaves |= directory.usage[rows, LAST_USED] <= steps - limits.steps_to_live
    if limits.min_norm is not None:
        norms = torch.linalg.vector_norm(weight, dim=1, dtype=accumulator_dtype(weight.dtype))
        leaves |= norms[rows] < limits.min_norm
    return leaves


def least_used(keys: Tensor, usage: Tensor, max_keys: int) -> Tensor:
    """A flag for each key beyond the limit. Of equal counts the longest idle go first, then the smallest keys."""
    leaves = torch.zeros_like(keys, dtype=torch.bool)
    if len(keys) > max_keys:
        order = keys.argsort()
        for column in (LAST_USED, COUNT):
            order = order[usage[order, column].argsort(stable=True)]
        leaves[order[: len(keys) - max_keys]] = True
    return leaves
