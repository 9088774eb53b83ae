"""Share the time among the stages, and write down each result as it comes."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from tilewright.common.errors import TilewrightError
from tilewright.common.text import format_table
from tilewright.gpu_report.pool import Pool, Result, Task

# The seconds after which a task counts as hung, and the share of the time by which its stage ends.
STAGES = {"list": (120, 1.0), "check": (90, 0.45), "compile": (90, 0.6), "bench": (45, 1.0)}
# Left for starting Python and for ending.
_MARGIN_SECONDS = 3


@dataclass
class Report:
    setting: dict[str, str]
    checks: list[Task]
    benchmarks: list[Task]
    results: list[Result] = field(default_factory=list)

    def of(self, stage: str) -> list[Result]:
        return [result for result in self.results if result["stage"] == stage]

    def failures(self) -> list[Result]:
        """A benchmark that was tried again answers for itself. It may only have lacked memory among the others."""
        tried = {result["case"] for result in self.of("bench")}
        failed = (result for result in self.results if result.get("failure"))
        return [result for result in failed if result["stage"] != "compile" or result["case"] not in tried]

    def overview(self) -> str:
        return (
            f"{len(self.of('check'))} of {len(self.checks)} checks and {len(self.of('bench'))} of "
            f"{len(self.benchmarks)} benchmarks ran. Failures: {len(self.failures())}."
        )

    def summary(self) -> str:
        failures = [
            [each["stage"], each["case"], each["dtype"], " ".join(each["failure"].split())[:300]]
            for each in self.failures()
        ]
        families = [self._family_row(family) for family in sorted({task["family"] for task in self.checks})]
        timings = [_timing_row(result) for result in self.of("bench") if not result["failure"]]
        sections = [
            "\n".join(f"{name}: {value}" for name, value in self.setting.items()),
            self.overview(),
            format_table(["failed in", "case", "dtype", "why"], failures) if failures else "",
            format_table(["checks of", "passed", "failed", "not run"], families),
            "A ratio is Tilewright's speed over the fastest peer's: above 1, Tilewright is faster.",
            format_table(["benchmark", "dtype", "microseconds", "rate", "fastest peer", "ratio"], timings),
        ]
        return "\n\n".join(filter(None, sections)) + "\n"

    def _family_row(self, family: str) -> list[object]:
        failed = [bool(result.get("failure")) for result in self.of("check") if result["family"] == family]
        planned = sum(task["family"] == family for task in self.checks)
        return [family, failed.count(False), failed.count(True), planned - len(failed)]


def _timing_row(result: Result) -> list[object]:
    ours = (each for each in result["measurements"] if each["contender"] == "tilewright")
    fastest = min(ours, key=lambda each: each["median_seconds"])
    rate = f"{fastest['rate']:,.0f} {result['rate_unit']}" if fastest["rate"] else ""
    peer = [result["fastest_peer"], f"{result['ratio']:.2f}"] if result["ratio"] else ["none", ""]
    return [result["case"], result["dtype"], f"{fastest['median_seconds'] * 1e6:,.1f}", rate, *peer]


def write_report(folder: Path, patterns: Sequence[str], device: str, seconds: float, jobs: int) -> Report:
    start, seconds = time.monotonic(), seconds - _MARGIN_SECONDS
    folder.mkdir(parents=True, exist_ok=True)
    if (results := folder / "results.jsonl").exists():
        raise TilewrightError(f"{folder} already holds a report; choose another folder")
    with (folder / "log.txt").open("a") as log, closing(Pool(jobs, log)) as pool:

        def run(stage: str, tasks: Sequence[Task], at_once: int) -> Iterator[Result]:
            patience, share = STAGES[stage]
            staged = (task | {"stage": stage, "device": device} for task in tasks)
            return pool.run(staged, at_once, patience, start + share * seconds)

        def record(found: Iterable[Result]) -> None:
            for result in found:
                report.results.append(result)
                with results.open("a") as file:
                    print(json.dumps(result), file=file)
                # Whenever this process is killed, it leaves a whole summary.
                (draft := folder / "summary.tmp").write_text(report.summary(), errors="replace")
                draft.replace(folder / "summary.txt")

        too_late: Result = {"failure": "the time ran out before any case"}
        listed = next(run("list", [{"patterns": list(patterns)}], 1), too_late)
        if "failure" in listed:
            raise TilewrightError(f"{listed['failure']} (see {log.name})")
        report = Report(listed["setting"], listed["checks"], listed["benchmarks"])
        record([{"stage": "setting", **report.setting}])
        record(run("check", report.checks, jobs))
        record(run("compile", report.benchmarks, jobs))
        hung = {result["case"] for result in report.of("compile") if result.get("hung")}
        record(run("bench", [task for task in report.benchmarks if task["case"] not in hung], 1))
    return report
