"""What a benchmark run found, and the figures derived from it."""

from __future__ import annotations

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tilewright.bench.timing import Timing
from tilewright.cases.case import Case
from tilewright.cases.workload import OURS

# Less than this is lost among the interpreter's own allocations, so ratios of memory count it as this much.
LEAST_MEMORY_BYTES = 10**6


@dataclass(frozen=True)
class Measurement:
    contender: str
    variant: str
    timing: Timing
    extra_bytes: int | None = None

    @property
    def label(self) -> str:
        return f"{self.contender} {self.variant}".strip()


@dataclass(frozen=True)
class Cost:
    """The work of one call, and the most of it a second that the machine has shown, if such work has a ceiling."""

    amount: float
    ceiling: float | None
    rate_unit: str

    def rate(self, timing: Timing) -> float:
        return self.amount / timing.median

    def share_of_ceiling(self, timing: Timing) -> float | None:
        return self.rate(timing) / self.ceiling if self.ceiling else None


@dataclass(frozen=True)
class CaseReport:
    """A case with a `failure` has no measurements. `skipped` says why a peer could not run."""

    case: Case
    measurements: Sequence[Measurement] = ()
    cost: Cost | None = None
    skipped: Mapping[str, str] = field(default_factory=dict)
    failure: str | None = None
    memory_landmarks: Mapping[str, int] = field(default_factory=dict)

    @property
    def fastest_variants(self) -> dict[str, Measurement]:
        names = dict.fromkeys(each.contender for each in self.measurements)
        return {name: _fastest(each for each in self.measurements if each.contender == name) for name in names}

    def ratio_to(self, measurement: Measurement) -> float:
        """Our speed over that of `measurement`: above 1, we are faster."""
        return measurement.timing.median / self.fastest_variants[OURS].timing.median

    def memory_ratio_to(self, measurement: Measurement) -> float | None:
        """The extra memory of `measurement` over that of our fastest variant: above 1, we need less."""
        theirs, ours = measurement.extra_bytes, self.fastest_variants[OURS].extra_bytes
        if theirs is None or ours is None:
            return None
        return max(theirs, LEAST_MEMORY_BYTES) / max(ours, LEAST_MEMORY_BYTES)

    @property
    def fastest_peer(self) -> Measurement | None:
        peers = [each for each in self.measurements if each.contender != OURS]
        return _fastest(peers) if peers else None

    @property
    def ratio(self) -> float | None:
        return self.ratio_to(self.fastest_peer) if self.fastest_peer else None

    def as_json(self) -> dict[str, Any]:
        return {
            "name": self.case.name,
            "family": self.case.family,
            "summary": self.case.summary,
            "ratio": self.ratio,
            "fastest_peer": self.fastest_peer and self.fastest_peer.label,
            "rate_unit": self.cost and self.cost.rate_unit,
            "ceiling": self.cost and self.cost.ceiling,
            "measurements": [self._measurement_as_json(each) for each in self.measurements],
            "memory_landmarks": dict(self.memory_landmarks),
            "skipped": dict(self.skipped),
            "failure": self.failure,
        }

    def _measurement_as_json(self, measurement: Measurement) -> dict[str, Any]:
        timing = measurement.timing
        return {
            "contender": measurement.contender,
            "variant": measurement.variant,
            "median_seconds": timing.median,
            "spread": timing.spread,
            "rounds": len(timing.samples),
            "ratio": self.ratio_to(measurement),
            "rate": self.cost and self.cost.rate(timing),
            "share_of_ceiling": self.cost and self.cost.share_of_ceiling(timing),
            "extra_memory_bytes": measurement.extra_bytes,
            "memory_ratio": self.memory_ratio_to(measurement),
        }


def _fastest(measurements: Iterable[Measurement]) -> Measurement:
    return min(measurements, key=lambda each: each.timing.median)


@dataclass(frozen=True)
class FamilySummary:
    """Of the ratios to each case's fastest peer."""

    family: str
    cases: int
    geometric_mean: float
    lowest: float


def summarize_families(reports: Sequence[CaseReport]) -> list[FamilySummary]:
    ratios: dict[str, list[float]] = {}
    for report in reports:
        if report.ratio is not None:
            ratios.setdefault(report.case.family, []).append(report.ratio)
    return [FamilySummary(name, len(each), statistics.geometric_mean(each), min(each)) for name, each in ratios.items()]
