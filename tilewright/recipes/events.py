"""What a run tells its caller: news as it goes, and a result at the end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Loaded:
    """The user's data is read. `description` says what was made of it."""

    description: str


@dataclass(frozen=True)
class Resumed:
    """`step` steps were done before. None were if there was no checkpoint to resume."""

    step: int
    steps: int


@dataclass(frozen=True)
class Progress:
    """`loss` is the mean over the steps since the last report."""

    step: int
    steps: int
    epoch: int
    loss: float


Event = Loaded | Resumed | Progress
Listener = Callable[[Event], None]


@dataclass(frozen=True)
class Result:
    """`losses` has each step's mean over its whole batch, and starts with the `loaded_steps` of a checkpoint.

    The speed and the times are those of this call alone. `weight_digests` has a hash of each rank's final weights,
    with all shards of its tables.
    """

    metrics: dict[str, float]
    losses: list[float]
    samples_per_second: float | None
    seconds: float
    warm_up_seconds: float
    train_samples: int
    test_samples: int
    device: str
    hardware: str
    ranks: int
    weight_digests: list[str]
    loaded_steps: int
    checkpoint_seconds: float
    data_description: str | None = None
