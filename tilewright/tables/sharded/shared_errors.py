"""Errors that all ranks raise, such as one rank's lack of room for its rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from tilewright.tables.sharded.collectives import gather_json, largest_of_ranks
from tilewright.tables.store import Store
from tilewright.tables.tiers.residency import HotTierFullError
from tilewright.tables.tiers.tiered import TieredStore

T = TypeVar("T")


class SharedError(RuntimeError):
    """All ranks raise this at the same point, so they stay in step."""


def failing_together(work: Callable[[], T], stores: Sequence[Store], group: Any) -> T:
    """`work` is local. A tiered store can fail in it, and the other ranks would then wait for this one.

    So with such a store, this is collective.
    """
    if not any(isinstance(store, TieredStore) for store in stores):
        return work()
    results, problem, device = [], "", stores[0].rows.device
    try:
        results.append(work())
    except (HotTierFullError, OSError) as error:
        problem = str(error)
    if largest_of_ranks(torch.tensor([int(not results)], device=device), group).item():
        rank, problem = next((rank, text) for rank, text in enumerate(gather_json(problem, group, device)) if text)
        raise SharedError(f"On rank {rank}: {problem}")
    return results[0]
