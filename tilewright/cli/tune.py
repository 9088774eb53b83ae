"""`tilewright tune`."""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.cli.bench import Dtype
from tilewright.cli.output import console, passing_note, print_error, print_json, print_table
from tilewright.common.text import printable

if TYPE_CHECKING:
    from rich.console import Console

    from tilewright.bench.tuning.search import Search
    from tilewright.bench.tuning.tuner import Tuner
    from tilewright.runtime.targets import Target


def tune(
    patterns: Annotated[
        list[str] | None,
        typer.Argument(metavar="CASE", help="Benchmark cases, as for bench. With none, and no shape: a common set."),
    ] = None,
    matmul: Annotated[
        list[str] | None, typer.Option(metavar="[Bx]MxNxK", help="A product of (M x K) by (K x N). Repeatable.")
    ] = None,
    linear: Annotated[
        list[str] | None, typer.Option(metavar="ROWSxINxOUT", help="A linear layer, both passes. Repeatable.")
    ] = None,
    conv: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NxCxHxW,...",
            help="A convolution, both passes: 16x64x56x56,out=128,kernel=3, then any of stride=, padding=, dilation= "
            "and groups=. Repeatable.",
        ),
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto: a GPU if there is one.")] = "auto",
    dtype: Annotated[Dtype, typer.Option(help="Type of the inputs and weights.")] = Dtype.FLOAT32,
    minutes: Annotated[float, typer.Option(help="Stop after about this long, keeping the tiles tuned so far.")] = 10,
    list_only: Annotated[bool, typer.Option("--list", help="Show the chosen cases and time nothing.")] = False,
    show: Annotated[bool, typer.Option("--show", help="Show the tuned tiles and time nothing.")] = False,
    forget: Annotated[bool, typer.Option("--forget", help="Remove this device's tuned tiles.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Find and store the fastest tiles for this device."""
    if not 0 < minutes < math.inf:
        raise typer.BadParameter(f"--minutes must be a finite number above 0, not {minutes}")
    if list_only + show + forget > 1:
        raise typer.BadParameter("give only one of --list, --show and --forget")
    if (show or forget) and (patterns or matmul or linear or conv):
        raise typer.BadParameter("--show and --forget take no cases or shapes")

    import torch

    from tilewright.bench.tuning.cases import cases_to_tune
    from tilewright.bench.tuning.tuner import Tuner
    from tilewright.cli.bench import list_cases
    from tilewright.recipes.devices import choose_device
    from tilewright.runtime.targets import device_target

    if show or forget:
        (_show if show else _forget)(device_target(choose_device(device)), as_json)
        return
    cases = cases_to_tune(patterns or [], matmul or [], linear or [], conv or [])
    if list_only:
        list_cases(cases, as_json)
        return
    tuner = Tuner(cases, choose_device(device), getattr(torch, dtype))
    _run(tuner, dtype, minutes, as_json)
    failed = [*tuner.failures, *(search.key.choice for search in tuner.searches.values() if search.failure)]
    if failed:
        print_error(f"could not tune {', '.join(dict.fromkeys(failed))}")
        raise typer.Exit(1)


def _run(tuner: Tuner, dtype: str, minutes: float, as_json: bool) -> None:
    screen = console(quiet=as_json)
    screen.print(f"{tuner.target.hardware}; {dtype}; at most about {minutes:g} min")
    try:
        for search in tuner.run(60 * minutes, passing_note):
            _print_search(screen, search)
    finally:
        _print_ending(screen, tuner)
        if as_json:
            print_json(
                {
                    "file": tuner.path,
                    "hardware": tuner.target.hardware,
                    "dtype": dtype,
                    "searches": [search.as_json() for search in tuner.searches.values()],
                    "failed_cases": tuner.failures,
                    "unreached_cases": [case.name for case in tuner.unreached],
                }
            )


def _print_search(screen: Console, search: Search) -> None:
    screen.print(f"{search.key.choice}  {_spelled(search.key.problem_as_json())}".rstrip(), style="bold")
    count = f"{len(search.tried)} tried" + ("" if search.is_finished else ", unfinished")
    if search.tile == search.start:
        screen.print(f"  keeps {_spelled(search.tile)} ({count})")
    else:
        change = f"{_spelled(search.start)} -> {_spelled(search.tile)}"
        screen.print(f"  {change}: {search.speedup:.2f}x ({count})", style="green")
    for tile, reason in search.skipped:
        screen.print(f"  skipped {_spelled(tile)}: {printable(reason)}", style="yellow")
    if search.failure:
        screen.print(f"  failed: {printable(search.failure)}", style="red")


def _print_ending(screen: Console, tuner: Tuner) -> None:
    unfinished = [search for search in tuner.searches.values() if not search.is_finished]
    for search in unfinished:
        if search.tried or search.tile != search.start:
            _print_search(screen, search)
    for name, failure in tuner.failures.items():
        screen.print(f"{name} failed: {printable(failure)}", style="red")
    changed = sum(search.tile != search.start for search in tuner.searches.values())
    place = printable(f", in {tuner.path}") if changed else ""
    screen.print(f"\nTiles changed: {changed} of {len(tuner.searches)}{place}")
    if unfinished or tuner.unreached:
        screen.print(
            f"Stopped early. Searches unfinished: {len(unfinished)}; cases not reached: {len(tuner.unreached)}. "
            "Give more --minutes or fewer cases; the next run starts from the stored tiles."
        )


def _show(target: Target, as_json: bool) -> None:
    from tilewright.bench.tuning.stored import review
    from tilewright.kernels.tiling.tuned_file import required_location

    entries = review(path := required_location(), target)
    if as_json:
        # A hand-edited entry may hold NaN, which JSON cannot.
        listed = json.loads(json.dumps(entries), parse_constant=str)
        print_json({"file": path, "hardware": target.hardware, "winners": listed})
    elif not entries:
        print(printable(f"No tuned tiles in {path}"))
    else:
        print(f"{printable(str(path))}\nThis device: {target.hardware}")
        for hardware in dict.fromkeys(_spelled(entry["hardware"]) for entry in entries):
            print(f"\n{hardware}")
            columns = ("choice", "problem", "tile", "status")
            chosen = (entry for entry in entries if _spelled(entry["hardware"]) == hardware)
            print_table(columns, [[_spelled(entry[column]) for column in columns] for entry in chosen])


def _forget(target: Target, as_json: bool) -> None:
    from tilewright.kernels.tiling.choice import reload_tuned_tiles
    from tilewright.kernels.tiling.tuned import forget
    from tilewright.kernels.tiling.tuned_file import required_location

    count = forget(path := required_location(), target)
    reload_tuned_tiles()
    if as_json:
        print_json({"file": path, "hardware": target.hardware, "forgotten": count})
    else:
        print(printable(f"Forgot {count} tuned tile{'s' * (count != 1)} of {target.hardware} in {path}"))


def _spelled(value: Any) -> str:
    text = " ".join(f"{name}={each}" for name, each in value.items()) if isinstance(value, dict) else str(value)
    return text if text.isascii() and text.isprintable() else ascii(text)
