"""Which rank holds a key. Checkpoints record nothing of it, so they load on any number of ranks."""

from __future__ import annotations

import torch
from torch import Tensor

# Not the slot hash: keys that share a rank would then crowd into the same slots.
_SALT = 0x2545F4914F6CDD1D
_MULTIPLIERS = (0x3C79AC492BA7B653, 0x1C69B3F74AC4AE35)


def owner_of(keys: Tensor, ranks: int) -> Tensor:
    """The rank of each int64 key. Sequential and strided keys spread as evenly as random ones."""
    mixed = keys ^ _SALT
    for multiplier in _MULTIPLIERS:
        mixed = (mixed ^ _high_half(mixed)) * multiplier
    return _high_half(mixed) % ranks


def order_by_owner(owners: Tensor, ranks: int) -> tuple[Tensor, list[int]]:
    """A stable order that puts each rank's entries together, and how many each has."""
    return owners.argsort(stable=True), torch.bincount(owners, minlength=ranks).tolist()


def _high_half(values: Tensor) -> Tensor:
    return (values >> 32) & 0xFFFFFFFF
