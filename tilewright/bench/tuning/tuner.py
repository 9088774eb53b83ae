"""Finds the keys that some cases consult, and shares a time budget among their searches."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from tilewright.bench.agreement import tolerance_for
from tilewright.bench.timing import Stopwatch, stopwatch_for
from tilewright.bench.tuning.contest import Contest, describe
from tilewright.bench.tuning.search import Search
from tilewright.bench.tuning.trials import Problem, consulted_by
from tilewright.cases.case import Case
from tilewright.cases.maker import Maker
from tilewright.cases.workload import OURS, Contender
from tilewright.kernels.tiling import tuned_file
from tilewright.kernels.tiling.choice import reload_tuned_tiles
from tilewright.kernels.tiling.tuned import Key
from tilewright.kernels.tiling.tuned_file import TunedTilesError
from tilewright.recipes.devices import make_current
from tilewright.runtime.targets import device_target

Announce = Callable[[str], AbstractContextManager[None]]


class Tuner:
    """Its attributes say how far it got, also after an interruption. `failures` is by the name of a case."""

    def __init__(
        self,
        cases: Sequence[Case],
        device: torch.device,
        dtype: torch.dtype,
        stopwatch: Stopwatch | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.path = tuned_file.required_location()
        tuned_file.check_editable(self.path)
        reload_tuned_tiles()
        make_current(device)
        self.target = device_target(device)
        self.searches: dict[Key, Search] = {}
        self.failures: dict[str, str] = {}
        self.unreached = deque(cases)
        self._device = device
        self._dtype = dtype
        self._stopwatch = stopwatch or stopwatch_for(device)
        self._clock = clock

    def run(self, seconds: float, announce: Announce = lambda _: nullcontext()) -> Iterator[Search]:
        """Yields each search that finishes. No case or candidate is begun after `seconds`."""
        began = self._clock()
        # Half of the time is kept for the searches, however many cases there are.
        while self.unreached and self._clock() < began + seconds / 2:
            with announce(f"running {self.unreached[0].name} ..."):
                self._survey(self.unreached[0])
            self.unreached.popleft()
        # Each pass shares out the time that is left, so what quick searches save goes to slow ones.
        while waiting := [search for search in self.searches.values() if not search.is_finished]:
            for done, search in enumerate(waiting):
                if (left := began + seconds - (now := self._clock())) <= 0:
                    return
                with announce(f"{done + 1}/{len(waiting)} tuning {search.key.choice} ..."):
                    self._advance(search, pause=now + left / (len(waiting) - done))
                if search.is_finished:
                    yield search

    def _contenders(self, case: Case) -> dict[str, Contender]:
        workload = case.workload(Maker(self._device, self._dtype))
        return {each.variant: each for each in workload.contenders if each.name == OURS}

    def _consulted_by(self, contender: Contender) -> dict[Key, Problem]:
        try:
            return consulted_by(contender, self.target)
        except Exception:
            # A tuned tile may be at fault, and only its search can unseat it.
            return consulted_by(contender, self.target, tuned=False)

    def _survey(self, case: Case) -> None:
        try:
            found = {name: self._consulted_by(each) for name, each in self._contenders(case).items()}
        except Exception as error:
            self.failures[case.name] = describe(error)
            return
        for variant, problems in found.items():
            for key, problem in problems.items():
                if key not in self.searches:
                    self.searches[key] = Search.of(self.path, self.target, key, problem)
                self.searches[key].cases.setdefault(case, variant)

    def _advance(self, search: Search, pause: float) -> None:
        """Inputs are made anew for each turn, so that only one key's take up memory."""
        try:
            contenders = [self._contenders(case)[variant] for case, variant in search.cases.items()]
            # Another key's tuned tile may have done away with the launch, and then only noise would be timed.
            contenders = [each for each in contenders if search.key in self._consulted_by(each)]
            if not contenders:
                search.is_needed = False
                return
            contest = Contest(contenders, search.trial(None), self._stopwatch, tolerance_for(self._device, self._dtype))
            search.drop_faulty_tile(contest)
            while not search.is_finished:
                search.try_next(contest)
                if self._clock() >= pause:
                    return
        except TunedTilesError:
            raise
        except Exception as error:
            search.failure = describe(error)
