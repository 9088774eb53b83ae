"""`tilewright audit`."""

from __future__ import annotations

import os
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated

import typer

from tilewright.cli.output import counting, print_error, print_json, print_table

if TYPE_CHECKING:
    from tilewright.verify.audit import Launch


class TargetName(StrEnum):
    SM_80 = "sm_80"
    SM_89 = "sm_89"
    SM_90 = "sm_90"
    SM_100 = "sm_100"
    GFX942 = "gfx942"


_HEADINGS = ["case", "kernel", "tile", "registers", "spills", "shared", "occupancy", "instructions"]
# Each job is a process that holds PyTorch and Triton's compiler.
_DEFAULT_MOST_JOBS = 8


def audit(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(metavar="CASE", help="A family, a name, its first words (conv2d) or a glob. Left out: all."),
    ] = None,
    targets: Annotated[
        list[TargetName] | None, typer.Option("--target", help="May be repeated. Left out: all five.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Compile every distinct launch for every target.")] = False,
    jobs: Annotated[int | None, typer.Option(min=1, help="Compilers at once. Left out: one a core, up to 8.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Compile the kernels for GPUs, and inspect the code. Needs no GPU."""
    from tilewright.cases.catalog import checked_cases
    from tilewright.recipes.devices import versions
    from tilewright.runtime.targets import GPU_TARGETS
    from tilewright.verify.audit import compile_plans, plan_audit, unreached_kernels

    cases = checked_cases(patterns or [])
    plans = [plan_audit(cases, GPU_TARGETS[name], full=full) for name in dict.fromkeys(targets or TargetName)]
    unreached = [] if patterns else unreached_kernels(plans)
    total = sum(len(plan.launches) for plan in plans)
    with counting("compiling", total) as advance:
        compile_plans(plans, jobs or min(len(os.sched_getaffinity(0)), _DEFAULT_MOST_JOBS), advance)
    faults = [f"{plan.target.name}: {fault}" for plan in plans for fault in plan.all_faults()]
    faults += [f"no case reaches {name}" for name in unreached]
    if as_json:
        launches = {plan.target.name: [launch.as_json() for launch in plan.launches] for plan in plans}
        print_json({"versions": versions(), "targets": launches, "faults": faults})
    else:
        for plan in plans:
            print(f"{plan.target.name}: {len(plan.launches)} launches")
            print_table(_HEADINGS, [_row(launch) for launch in plan.launches])
            print()
        print(*(f"FAULT {fault}" for fault in faults), sep="\n", end="\n" * bool(faults))
    if faults:
        print_error(f"the audit found {len(faults)} fault{'s' * (len(faults) != 1)}")
        raise typer.Exit(1)
    if not as_json:
        print(f"No fault in {total} launches. They were compiled and inspected, not run.")


def _row(launch: Launch) -> list[object]:
    names, code = [launch.case, launch.record.name, launch.record.tile], launch.code
    if code is None:
        return [*names, "", "", "", "", "did not compile"]
    counts = " ".join(f"{name}:{count}" for kind in code.instructions.values() for name, count in kind.items())
    return [*names, code.registers, code.spilled_bytes, code.shared_bytes, f"{launch.occupancy:.0%}", counts]
