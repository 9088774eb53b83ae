"""`tilewright check`."""

from __future__ import annotations

import platform
from typing import TYPE_CHECKING, Annotated

import typer

from tilewright.cli.output import counting, print_error, print_json, print_table

if TYPE_CHECKING:
    import torch

    from tilewright.verify.check import Outcome

_HEADINGS = ["case", "dtype", "aspect", "our error", "PyTorch's", "verdict"]


def check(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(metavar="CASE", help="A family, a name, its first words (conv2d) or a glob. Left out: all."),
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto: a GPU if there is one.")] = "auto",
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Chooses the random inputs.")] = 0,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Compare every operator with PyTorch on this machine. The reference is in float64. Run it for a bug report."""
    from tilewright.cases.catalog import checked_cases
    from tilewright.common.errors import TilewrightError
    from tilewright.recipes.devices import choose_device, make_current
    from tilewright.verify.check import planned_checks

    chosen = choose_device(device)
    make_current(chosen)
    checks = planned_checks(checked_cases(patterns or []), chosen, seed)
    if not checks:
        raise TilewrightError("the chosen cases are only compiled, never run; use tilewright audit")
    setting = _describe_setting(chosen)
    outcomes = []
    with counting("checking", len(checks)) as advance:
        for run in checks:
            outcomes.append(run())
            advance()
    if as_json:
        print_json({"setting": setting, "checks": [_as_json(outcome) for outcome in outcomes]})
    else:
        print(*(f"{name}: {value}" for name, value in setting.items()), "", sep="\n")
        print_table(_HEADINGS, [_row(outcome) for outcome in outcomes])
    if failed := sum(outcome.failure is not None for outcome in outcomes):
        print_error(f"{failed} of {len(outcomes)} checks failed")
        raise typer.Exit(1)
    if not as_json:
        print(f"\nAll {len(outcomes)} checks passed.")


def _describe_setting(device: torch.device) -> dict[str, str]:
    import torch

    from tilewright.compiler.host import instruction_set
    from tilewright.recipes.devices import describe_hardware, versions
    from tilewright.runtime.cpu.build import describe_compiler
    from tilewright.runtime.targets import device_target

    setting = versions() | {"python": platform.python_version(), "system": platform.platform()}
    setting |= {"device": str(device), "hardware": describe_hardware(device)}
    if device.type == "cpu":
        return setting | {"vectors": instruction_set().name, "C compiler": describe_compiler()}
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    return setting | {"target": device_target(device).name, "toolkit": toolkit}


def _as_json(outcome: Outcome) -> dict[str, object]:
    from tilewright.common.dtypes import dtype_name

    ours, theirs = (outcome.accuracy.ours, outcome.accuracy.theirs) if outcome.accuracy else (None, None)
    names = {"case": outcome.case, "dtype": dtype_name(outcome.dtype), "aspect": outcome.aspect}
    return names | {"our_error": ours, "torch_error": theirs, "failure": outcome.failure}


def _row(outcome: Outcome) -> list[object]:
    *names, ours, theirs, failure = _as_json(outcome).values()
    errors = ["" if error is None else f"{error:.1e}" for error in (ours, theirs)]
    return [*names, *errors, "ok" if failure is None else "FAILED: " + " ".join(str(failure).split())]
