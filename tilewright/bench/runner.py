"""Runs a case: prepare each contender, check its results, then time them all in turn."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import torch

from tilewright.bench.agreement import find_disagreement, settled_results, tolerance_for
from tilewright.bench.case import EAGER, OURS, BenchError, Call, Case, Contender, Setup, Workload
from tilewright.bench.ceilings import Ceilings
from tilewright.bench.report import CaseReport, Cost, Measurement
from tilewright.bench.timing import stopwatch_for, time_in_turn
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
        dtype = str(self._dtype).removeprefix("torch.")
        return Environment(str(self._device), describe_hardware(self._device), dtype, versions())

    def run(self, case: Case) -> CaseReport:
        # Otherwise earlier cases use up the limit on recompiling, and later ones would run eagerly.
        torch.compiler.reset()
        # A user who wants speed lets cuDNN search for its best algorithm, so the peers get that too.
        was_searching, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            return self._measure(case)
        except RuntimeError as error:
            return CaseReport(case, failure=_first_line(error))
        finally:
            torch.backends.cudnn.benchmark = was_searching

    def _measure(self, case: Case) -> CaseReport:
        workload = case.build(Setup(self._device, self._dtype))
        calls, skipped = self._checked_calls(workload)
        stopwatch = stopwatch_for(self._device, host_bound=workload.host_bound)
        timings = time_in_turn(list(calls.values()), stopwatch, self._seconds)
        measurements = [Measurement(each.name, each.variant, time) for each, time in zip(calls, timings, strict=True)]
        return CaseReport(case, measurements, self._cost_of(workload), skipped)

    def _checked_calls(self, workload: Workload) -> tuple[dict[Contender, Call], dict[str, str]]:
        """The calls that agree with the reference, and the reasons why any peers could not run."""
        referee = next(each for each in workload.contenders if each.name == EAGER)
        reference = settled_results(referee.prepare())
        tolerance = tolerance_for(self._device, self._dtype)
        calls, skipped = {}, {}
        for contender in workload.contenders:
            if contender.name != OURS and contender.name not in self._peers:
                continue
            try:
                call = contender.prepare()
                results = settled_results(call)
            except RuntimeError as error:
                if contender.name == OURS:
                    raise
                skipped[contender.label] = _first_line(error)
                continue
            if disagreement := find_disagreement(results, reference, tolerance):
                raise BenchError(f"{contender.label} disagrees with {referee.label}: {disagreement}")
            calls[contender] = call
        return calls, skipped

    def _cost_of(self, workload: Workload) -> Cost | None:
        if workload.flops:
            return Cost(workload.flops / 1e9, self._ceilings.flops_per_second / 1e9, "GFLOP/s")
        if workload.bytes_moved:
            return Cost(workload.bytes_moved / 1e9, self._ceilings.bytes_per_second(workload.bytes_moved) / 1e9, "GB/s")
        return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
