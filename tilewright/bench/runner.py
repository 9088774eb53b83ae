"""Runs a case: prepare each contender, check its results, then time them all in turn."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass

import torch

from tilewright.bench.agreement import find_disagreement, settled_results, tolerance_for
from tilewright.bench.ceilings import Ceilings
from tilewright.bench.memory import extra_peak_bytes
from tilewright.bench.report import CaseReport, Cost, Measurement
from tilewright.bench.timing import stopwatch_for, time_in_turn, time_slow_calls
from tilewright.cases.case import Case
from tilewright.cases.maker import Maker
from tilewright.cases.workload import OURS, PEERS, BenchError, Call, Contender, Workload
from tilewright.common.dtypes import dtype_name
from tilewright.recipes.devices import describe_hardware, make_current, versions


@dataclass(frozen=True)
class Environment:
    """What a reader needs in order to judge or repeat the figures."""

    device: str
    hardware: str
    dtype: str
    versions: dict[str, str]


class Runner:
    """Each contender of a case is timed for about `seconds`."""

    def __init__(self, device: torch.device, dtype: torch.dtype, peers: Collection[str], seconds: float) -> None:
        make_current(device)
        self._device = device
        self._dtype = dtype
        self._peers = peers
        self._seconds = seconds
        self._ceilings = Ceilings(device, dtype)

    @property
    def environment(self) -> Environment:
        return Environment(str(self._device), describe_hardware(self._device), dtype_name(self._dtype), versions())

    def run(self, case: Case) -> CaseReport:
        if case.needs and not importlib.util.find_spec(case.needs):
            return CaseReport(case, skipped={case.name: f"it needs {case.needs}, which is not installed"})
        # Otherwise earlier cases use up the limit on recompiling, and later ones would run eagerly.
        torch.compiler.reset()
        # A user who wants speed lets cuDNN search for its best algorithm, so the peers get that too.
        was_searching, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with closing(Maker(self._device, self._dtype)) as make:
                return self._measure(case, case.workload(make))
        except RuntimeError as error:
            return CaseReport(case, failure=_first_line(error))
        finally:
            torch.backends.cudnn.benchmark = was_searching

    def _measure(self, case: Case, workload: Workload) -> CaseReport:
        calls, skipped = self._checked_calls(workload)
        if workload.is_slow and self._device.type == "cpu":
            timings = time_slow_calls(list(calls.values()))
        else:
            stopwatch = stopwatch_for(self._device, host_bound=workload.host_bound)
            timings = time_in_turn(list(calls.values()), stopwatch, self._seconds)
        measurements = [
            Measurement(contender.name, contender.variant, timing, self._memory_of(call, workload))
            for (contender, call), timing in zip(calls.items(), timings, strict=True)
        ]
        cost = self._cost_of(workload)
        return CaseReport(case, measurements, cost, skipped, memory_landmarks=workload.memory_landmarks)

    def _memory_of(self, call: Call, workload: Workload) -> int | None:
        return extra_peak_bytes(call, self._device, workload.is_slow) if workload.measures_memory else None

    def _reference(self, workload: Workload) -> tuple[str, Sequence[torch.Tensor], float]:
        """Its name, its results, and how far a contender's may be from them."""
        if workload.expected is not None:
            return "what is expected", workload.expected, 0.0
        referee = next(each for each in workload.contenders if each.name == workload.referee)
        results = settled_results(referee.prepare(), workload.is_slow)
        return referee.label, results, tolerance_for(self._device, workload.precision or self._dtype)

    def _checked_calls(self, workload: Workload) -> tuple[dict[Contender, Call], dict[str, str]]:
        """The calls that agree with the reference, and the reasons why any peers could not run."""
        shared = functools.cache(lambda: self._reference(workload))
        calls, skipped = {}, {}
        for contender in workload.contenders:
            if contender.name != OURS and contender.name not in self._peers:
                continue
            try:
                call = contender.prepare()
                results = settled_results(call, workload.is_slow)
            except RuntimeError as error:
                if contender.name == OURS:
                    raise
                skipped[contender.label] = _first_line(error)
                continue
            if contender.reference is None:
                referee, reference, tolerance = shared()
            else:
                referee, reference = "its reference", settled_results(contender.reference(), workload.is_slow)
                tolerance = tolerance_for(self._device, self._dtype)
            if disagreement := find_disagreement(results, reference, tolerance):
                raise BenchError(f"{contender.label} disagrees with {referee}: {disagreement}")
            calls[contender] = call
        return calls, skipped

    def _cost_of(self, workload: Workload) -> Cost | None:
        if workload.flops:
            return Cost(workload.flops / 1e9, self._ceilings.flops_per_second / 1e9, "GFLOP/s")
        if workload.bytes_moved:
            return Cost(workload.bytes_moved / 1e9, self._ceilings.bytes_per_second(workload.bytes_moved) / 1e9, "GB/s")
        if workload.counted:
            amount, unit = workload.counted
            return Cost(amount, None, unit)
        return None


def select_peers(choice: str) -> list[str]:
    """`choice` is names between commas, `none`, or `all` for every peer that is installed."""
    names = [name.strip().lower() for name in choice.split(",")]
    installed = [name for name, module in PEERS.items() if importlib.util.find_spec(module)]
    if names == ["all"]:
        return installed
    if names == ["none"]:
        return []
    for name in names:
        if name not in PEERS:
            raise BenchError(f"unknown peer {name!r}; use all, none, or some of {', '.join(PEERS)}")
        if name not in installed:
            raise BenchError(f"the peer {name} needs the module {PEERS[name]}, which is not installed")
    return names


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
