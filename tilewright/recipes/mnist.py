"""The way in to `tilewright train mnist`: alone, in workers of our own, or under `torchrun`."""

from __future__ import annotations

from tilewright.recipes.errors import TrainingError
from tilewright.recipes.ranks import Rank
from tilewright.recipes.settings import Settings
from tilewright.recipes.training import ProgressListener, Result, train_rank
from tilewright.recipes.workers import train_in_workers


def train_mnist(settings: Settings, on_progress: ProgressListener = lambda _: None) -> Result:
    rank = Rank.from_environment()
    if rank is None and settings.nproc > 1:
        return train_in_workers(settings, on_progress)
    if rank is not None and settings.nproc not in (1, rank.local_count):
        raise TrainingError(f"torchrun has started the ranks already; leave out --nproc {settings.nproc}")
    return train_rank(settings, rank or Rank(), on_progress)


def speaks_for_the_run() -> bool:
    """Under `torchrun` every rank runs the command, and only the first should print."""
    return (Rank.from_environment() or Rank()).index == 0
