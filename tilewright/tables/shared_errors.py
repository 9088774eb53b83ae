"""One rank's lack of room for its rows, as an error of all ranks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from tilewright.tables.collectives import gather_json, largest_of_ranks
from tilewright.tables.exchange import SharedError
from tilewright.tables.residency import HotTierFullError

T = TypeVar("T")


def raising_on_all_ranks(work: Callable[[], T], group: Any, device: torch.device) -> T:
    """Collective. `work` is local. Without this, the other ranks would wait for the one on which it failed."""
    results, problem = [], ""
    try:
        results.append(work())
    except (HotTierFullError, OSError) as error:
        problem = str(error)
    if largest_of_ranks(torch.tensor([int(not results)], device=device), group).item():
        rank, problem = next((rank, text) for rank, text in enumerate(gather_json(problem, group, device)) if text)
        raise SharedError(f"On rank {rank}: {problem}")
    return results[0]
