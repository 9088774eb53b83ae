"""Times several calls in turn, so that a change in the machine's speed falls on all of them alike."""

from __future__ import annotations

import contextlib
import gc
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from tilewright.recipes.devices import synchronize

MIN_ROUNDS = 5
MAX_ROUNDS = 200
# A short call is repeated until its sample lasts about this long.
SAMPLE_SECONDS = 0.005
MAX_REPEATS = 1000
# Several times the last-level cache of any GPU that we target.
CACHE_CLEARING_BYTES = 512 << 20
MAX_GPU_REPEATS = 10


@dataclass(frozen=True)
class Timing:
    """Seconds a call, one figure for each round."""

    samples: Sequence[float]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """The interquartile range, as a share of the median."""
        lower, _, upper = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (upper - lower) / self.median


class Stopwatch(Protocol):
    def __call__(self, call: Callable[[], object], repeats: int) -> float:
        """The mean seconds a call, over at most `repeats` of them."""


class HostStopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device

    def __call__(self, call: Callable[[], object], repeats: int) -> float:
        # The contender before has filled the caches and the allocator with its own things.
        call()
        synchronize(self._device)
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        synchronize(self._device)
        return (time.perf_counter() - start) / repeats


class GpuStopwatch:
    """Device events around each call, which starts from a cleared cache."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._cache_filler = torch.empty(CACHE_CLEARING_BYTES // 4, dtype=torch.int32, device=device)

    def __call__(self, call: Callable[[], object], repeats: int) -> float:
        events = [
            (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
            for _ in range(min(repeats, MAX_GPU_REPEATS))
        ]
        for start, end in events:
            self._cache_filler.zero_()
            start.record()
            call()
            end.record()
        synchronize(self._device)
        return statistics.fmean(start.elapsed_time(end) for start, end in events) / 1000


def stopwatch_for(device: torch.device, *, host_bound: bool = False) -> Stopwatch:
    return GpuStopwatch(device) if device.type == "cuda" and not host_bound else HostStopwatch(device)


def time_in_turn(calls: Sequence[Callable[[], object]], stopwatch: Stopwatch, seconds: float) -> list[Timing]:
    """One sample of each call in every round, for about `seconds` a call."""
    estimates = [max(stopwatch(call, 1), SAMPLE_SECONDS / MAX_REPEATS) for call in calls]
    repeats = [math.ceil(SAMPLE_SECONDS / estimate) for estimate in estimates]
    round_seconds = sum(estimate * count for estimate, count in zip(estimates, repeats, strict=True))
    rounds = int(min(max(seconds * len(calls) / round_seconds, MIN_ROUNDS), MAX_ROUNDS))
    samples: list[list[float]] = [[] for _ in calls]
    with _garbage_collection_paused():
        for first in range(rounds):
            for turn in range(len(calls)):
                index = (first + turn) % len(calls)
                samples[index].append(stopwatch(calls[index], repeats[index]))
    return [Timing(each) for each in samples]


def time_slow_calls(calls: Sequence[Callable[[], object]]) -> list[Timing]:
    """Two samples of each, there and back. A CPU call of several seconds gains nothing from warm caches."""
    samples: list[list[float]] = [[] for _ in calls]
    for index in (*range(len(calls)), *reversed(range(len(calls)))):
        start = time.perf_counter()
        calls[index]()
        samples[index].append(time.perf_counter() - start)
    return [Timing(each) for each in samples]


@contextlib.contextmanager
def _garbage_collection_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
