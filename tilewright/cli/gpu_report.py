"""`tilewright gpu-report`."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Annotated

import typer

# Each job is a process with a CUDA context, which takes some of the card's memory.
_DEFAULT_MOST_JOBS = 16


def gpu_report(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(metavar="CASE", help="A family, a name, its first words (conv2d) or a glob. Left out: all."),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="Where the report is written.")] = Path("gpu-report"),
    minutes: Annotated[float, typer.Option(help="It ends within this time.")] = 9,
    device: Annotated[str, typer.Option(help="cuda, cuda:N, or cpu for a rehearsal.")] = "cuda",
    jobs: Annotated[int | None, typer.Option(min=1, help="Processes at once. Left out: one a core, up to 16.")] = None,
) -> None:
    """Check, then time, all that a few minutes on a GPU allow."""
    if not 0 < minutes < math.inf:
        raise typer.BadParameter(f"--minutes must be a finite number above 0, not {minutes}")

    from tilewright.gpu_report.report import write_report

    jobs = jobs or min(len(os.sched_getaffinity(0)), _DEFAULT_MOST_JOBS)
    print(f"Writing {out / 'summary.txt'}, for at most {minutes:g} minutes.", flush=True)
    report = write_report(out, patterns or [], device, 60 * minutes, jobs)
    print(report.overview())
    if report.failures():
        raise typer.Exit(1)
