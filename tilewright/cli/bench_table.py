"""The table that `tilewright bench` prints. Its columns are fixed, because rows appear as they are measured."""

from __future__ import annotations

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from tilewright.bench.report import CaseReport, FamilySummary, Measurement
from tilewright.bench.runner import Environment
from tilewright.cases.workload import OURS
from tilewright.common.text import printable


def print_heading(screen: Console, environment: Environment) -> None:
    versions = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    screen.print(f"{environment.device} ({environment.hardware}), {environment.dtype}; {versions}")
    screen.print("A ratio is Tilewright's speed over that peer's: above 1, Tilewright is faster.\n", style="dim")
    screen.print(_row("", "median", "spread", Text("ratio"), "rate", "of ceiling"), style="bold")


def print_case(screen: Console, report: CaseReport) -> None:
    screen.print(Text.assemble((report.case.name, "bold"), "  ", (printable(report.case.summary), "dim")))
    for measurement in report.fastest_variants.values():
        screen.print(_measurement_row(report, measurement))
    if memory := _memory_figures(report):
        screen.print(Text.assemble("  extra memory: ", Text("; ").join(memory)))
    for label, reason in report.skipped.items():
        screen.print(f"  {label} could not run: {printable(reason)}", style="yellow")
    if report.failure:
        screen.print(f"  failed: {printable(report.failure)}", style="red")


def print_families(screen: Console, families: Sequence[FamilySummary]) -> None:
    if sum(each.cases for each in families) < 2:
        return
    screen.print(f"\n{'Against the fastest peer':<26}{'cases':>6}{'geometric mean':>17}{'lowest':>9}", style="bold")
    for each in families:
        mean, lowest = _ratio(each.geometric_mean), _ratio(each.lowest)
        screen.print(Text.assemble(f"  {each.family:<24}{each.cases:>6}", _right(mean, 17), _right(lowest, 9)))


def _measurement_row(report: CaseReport, measurement: Measurement) -> Text:
    timing, cost = measurement.timing, report.cost
    ratio = Text() if measurement.contender == OURS else _ratio(report.ratio_to(measurement))
    rate = f"{_count(cost.rate(timing))} {cost.rate_unit}" if cost else ""
    share = f"{cost.share_of_ceiling(timing):.0%}" if cost and cost.ceiling else ""
    return _row(measurement.label, _duration(timing.median), f"{timing.spread:.1%}", ratio, rate, share)


def _memory_figures(report: CaseReport) -> list[Text]:
    figures = []
    for each in report.fastest_variants.values():
        if each.extra_bytes is not None and (ratio := report.memory_ratio_to(each)):
            comparison = () if each.contender == OURS else (", ", _ratio(ratio), " ours")
            figures.append(Text.assemble(f"{each.label} {_megabytes(each.extra_bytes)}", *comparison))
    return figures + [Text(f"{name} {_megabytes(size)}") for name, size in report.memory_landmarks.items()]


def _count(amount: float) -> str:
    return f"{amount / 1e6:,.1f}M" if amount >= 1e6 else f"{amount:,.{0 if amount >= 1e4 else 1}f}"


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _row(label: str, median: str, spread: str, ratio: Text, rate: str, share: str) -> Text:
    row = Text.assemble(f"  {label:<18}{median:>10}{spread:>8}", _right(ratio, 8), f" {rate:>18}{share:>12}")
    row.rstrip()
    return row


def _right(text: Text, width: int) -> Text:
    return Text.assemble(" " * (width - len(text)), text)


def _ratio(ratio: float) -> Text:
    return Text(f"{ratio:.2f}x", style="green" if ratio >= 1 else "yellow")


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.1f} us"
