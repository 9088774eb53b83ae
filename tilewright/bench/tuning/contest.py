"""Decides whether one tile beats another, on all the calls that would share it."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.bench.agreement import find_disagreement
from tilewright.bench.timing import SAMPLE_SECONDS, Stopwatch, time_in_turn
from tilewright.bench.tuning.trials import Trial
from tilewright.cases.workload import Call, Contender

# A better tile gains this much on average, and loses less than this on any one call.
MARGIN = 1.03
SHARE_OF_ROUNDS_TO_WIN = 0.75
GLANCES = 2
HOPELESS_GAIN = 0.5
# For each tile and call: a first look, then a longer one that luck is unlikely to pass too.
SECONDS = (0.05, 0.15)


@dataclass(frozen=True)
class _Entrant:
    trial: Trial
    call: Call

    def __call__(self) -> object:
        return self.call()


class Contest:
    """`default` gives the results that every other tile must reproduce."""

    def __init__(self, contenders: Sequence[Contender], default: Trial, stopwatch: Stopwatch, tolerance: float) -> None:
        self._contenders = contenders
        self._stopwatch = stopwatch
        self._tolerance = tolerance
        self._references = [default.results(contender) for contender in contenders]
        with default.applied():
            self._calls = [contender.prepare() for contender in contenders]

    def fault(self, trial: Trial) -> str | None:
        """Why the tile cannot be used, if it cannot. This also compiles it."""
        for contender, reference in zip(self._contenders, self._references, strict=True):
            try:
                results = trial.results(contender)
            # Triton's errors for a tile that does not compile or fit share no narrower base with torch's and ours.
            except Exception as error:
                return describe(error)
            if disagreement := find_disagreement(results, reference, self._tolerance):
                return f"it disagrees with the default tile: {disagreement}"
        return None

    def gain(self, incumbent: Trial, candidate: Trial) -> float | None:
        """The candidate's speed over the incumbent's, if it is clearly faster twice."""
        pairs = [(_Entrant(incumbent, call), _Entrant(candidate, call)) for call in self._calls]
        # A first call makes its incoming gradient and a plan for its tiles, which must not be timed.
        for entrant in itertools.chain(*pairs):
            with entrant.trial.applied():
                entrant()
        if not self._looks_promising(pairs):
            return None
        for seconds in SECONDS:
            if (gain := self._measured_gain(pairs, seconds)) is None:
                return None
        return gain

    def _looks_promising(self, pairs: Sequence[tuple[_Entrant, _Entrant]]) -> bool:
        """Most candidates lose, and a few single samples show it for much less than a full timing."""
        for _ in range(GLANCES):
            times = [(self._time(old, 1), self._time(new, 1)) for old, new in pairs]
            gain = statistics.geometric_mean(old / new for old, new in times)
            if gain < HOPELESS_GAIN:
                return False
            # One sample of a short call says little, and its full timing is cheap.
            if gain > MARGIN or max(old for old, _ in times) < SAMPLE_SECONDS:
                return True
        return False

    def _measured_gain(self, pairs: Sequence[tuple[_Entrant, _Entrant]], seconds: float) -> float | None:
        gains, shares_won = [], []
        for pair in pairs:
            old, new = time_in_turn(pair, self._time, seconds)
            # Within a round, both met the same machine.
            ratios = [before / after for before, after in zip(old.samples, new.samples, strict=True)]
            gains.append(statistics.median(ratios))
            shares_won.append(statistics.fmean(ratio > 1 for ratio in ratios))
            if gains[-1] < 1 / MARGIN:
                return None
        gain = statistics.geometric_mean(gains)
        return gain if gain >= MARGIN and max(shares_won) >= SHARE_OF_ROUNDS_TO_WIN else None

    def _time(self, call: Callable[[], Any], repeats: int) -> float:
        """Tiles are switched outside the timed region."""
        assert isinstance(call, _Entrant)
        with call.trial.applied():
            return self._stopwatch(call.call, repeats)


def describe(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}".removesuffix(": ")
