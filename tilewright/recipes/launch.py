"""The way in to `tilewright train`: alone, in workers of our own, or under `torchrun`."""

from __future__ import annotations

from contextlib import nullcontext

from tilewright.recipes.errors import TrainingError
from tilewright.recipes.events import Listener, Result
from tilewright.recipes.ranks import Rank
from tilewright.recipes.settings import Settings
from tilewright.recipes.training import train_rank
from tilewright.recipes.workers import Setup, train_in_workers


def train(settings: Settings, listener: Listener = lambda _: None, worker_setup: Setup = nullcontext) -> Result:
    """Each worker of our own runs inside `worker_setup()`, since it inherits none of this process's state."""
    rank = Rank.from_environment()
    if rank is None and settings.nproc > 1:
        return train_in_workers(settings, listener, worker_setup)
    if rank is not None and settings.nproc not in (1, rank.local_count):
        raise TrainingError(f"torchrun has started the ranks already; leave out --nproc {settings.nproc}")
    return train_rank(settings, rank or Rank(), listener)


def speaks_for_the_run() -> bool:
    """Under `torchrun` every rank runs the command, and only the first should print."""
    return (Rank.from_environment() or Rank()).index == 0
