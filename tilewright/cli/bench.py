"""`tilewright bench`."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilewright.cli.output import console, passing_note, print_error, print_json
from tilewright.common.text import printable

if TYPE_CHECKING:
    from tilewright.bench.report import CaseReport
    from tilewright.bench.runner import Runner
    from tilewright.cases.case import Case


class Dtype(StrEnum):
    FLOAT32 = "float32"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"


def bench(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(metavar="CASE", help="A family, a name, its first words (gemm-1024) or a glob. Left out: all."),
    ] = None,
    list_only: Annotated[bool, typer.Option("--list", help="Show the cases and time nothing.")] = False,
    peers: Annotated[str, typer.Option(help="all, none, or names such as eager,compile.")] = "all",
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto: a GPU if there is one.")] = "auto",
    dtype: Annotated[Dtype, typer.Option(help="Type of the inputs and weights.")] = Dtype.FLOAT32,
    seconds: Annotated[float, typer.Option(help="About how long to time each contender of a case.")] = 0.5,
    plot: Annotated[Path | None, typer.Option(metavar="FILE", help="Also draw a chart: .png, .svg or .pdf.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Time Tilewright against its peers. They run in turn, after a check that their results agree."""
    if not 0 <= seconds < math.inf:
        raise typer.BadParameter(f"--seconds must be a finite number, 0 or more, not {seconds}")

    import torch

    from tilewright.bench.plot import check_can_plot, plot_ratios
    from tilewright.bench.runner import Runner, select_peers
    from tilewright.cases.catalog import benchmarks
    from tilewright.recipes.devices import choose_device

    cases = benchmarks(patterns or [])
    if list_only:
        list_cases(cases, as_json)
        return
    runner = Runner(choose_device(device), getattr(torch, dtype), select_peers(peers), seconds)
    if plot:
        check_can_plot(plot)
    reports = _run_cases(runner, cases, as_json)
    if plot:
        plot_ratios(reports, runner.environment, plot)
    if failed := [report.case.name for report in reports if report.failure]:
        print_error(f"{len(failed)} of {len(reports)} cases failed: {', '.join(failed)}")
        raise typer.Exit(1)


def list_cases(cases: Sequence[Case], as_json: bool) -> None:
    if as_json:
        print_json({"cases": [{"name": case.name, "family": case.family, "summary": case.summary} for case in cases]})
        return
    width = max(len(case.name) for case in cases)
    for case in cases:
        print(f"{case.name:<{width}}  {printable(case.summary)}")


def _run_cases(runner: Runner, cases: Sequence[Case], as_json: bool) -> list[CaseReport]:
    """Prints each case as it ends, so an interrupted run keeps its figures."""
    from tilewright.bench.report import summarize_families
    from tilewright.cli import bench_table

    screen = console(quiet=as_json)
    bench_table.print_heading(screen, runner.environment)
    reports = []
    for number, case in enumerate(cases, 1):
        with passing_note(f"{number}/{len(cases)} {case.name} ..."):
            reports.append(runner.run(case))
        bench_table.print_case(screen, reports[-1])
    families = summarize_families(reports)
    bench_table.print_families(screen, families)
    if as_json:
        findings = {"cases": [each.as_json() for each in reports], "families": list(map(dataclasses.asdict, families))}
        print_json(dataclasses.asdict(runner.environment) | findings)
    return reports
