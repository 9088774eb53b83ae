"""`tilewright ckpt`."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.cli.flags import naming_flags
from tilewright.cli.output import print_exception, print_json, print_table
from tilewright.common.text import printable

if TYPE_CHECKING:
    from tilewright.checkpoint.foreign import Hints

app = typer.Typer(no_args_is_help=True, help="Look into checkpoints, and rewrite them by rules.")

Source = Annotated[
    Path, typer.Argument(help="A FlexCheckpoint, Hugging Face or DCP folder, or a safetensors or torch.save file.")
]
WeightsKey = Annotated[str | None, typer.Option(metavar="KEY", help="Where a nested file keeps its weights.")]
OptimizerKey = Annotated[str | None, typer.Option(metavar="KEY", help="Where a nested file keeps its optimizer.")]
ParamNames = Annotated[
    Path | None, typer.Option(metavar="FILE", help="For optimizer state keyed by integers: its parameters, one a line.")
]
WeightsOnly = Annotated[bool, typer.Option("--weights-only", help="Leave out optimizers, state, RNG and extra.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


@app.command()
def inspect(
    context: typer.Context,
    path: Source,
    weights_only: WeightsOnly = False,
    weights_key: WeightsKey = None,
    optimizer_key: OptimizerKey = None,
    param_names: ParamNames = None,
    as_json: Json = False,
) -> None:
    """List what a checkpoint holds."""
    from tilewright.checkpoint.errors import CheckpointError
    from tilewright.checkpoint.inspection import WEIGHTS, listing_of
    from tilewright.checkpoint.opening import open_contents

    with naming_flags(context, path):
        contents = open_contents(path, _hints(weights_key, optimizer_key, param_names))
    try:
        with naming_flags(context, path):
            listing, failure = listing_of(contents, weights_only), None
    except CheckpointError as error:
        listing, failure = listing_of(contents, weights_only=True), error
    own = [row for row in listing if row["section"] == WEIGHTS and row["shape"] is not None and not row["tied_to"]]
    elements, size = sum(math.prod(row["shape"]) for row in own), sum(row["bytes"] for row in own)
    if as_json:
        print_json({"format": contents.format, "weight_elements": elements, "weight_bytes": size, "entries": listing})
    else:
        print(f"{contents.format}: {len(own):,} weights with {elements:,} elements, {size / 1e6:,.1f} MB")
        print_table(["section", "key", "name", "dtype", "shape", ""], [_cells(row) for row in listing])
    if failure:
        print_exception(failure, "only the weights are listed: ")


@app.command()
def verify(
    context: typer.Context,
    path: Source,
    weights_only: WeightsOnly = False,
    weights_key: WeightsKey = None,
    optimizer_key: OptimizerKey = None,
    param_names: ParamNames = None,
    as_json: Json = False,
) -> None:
    """Check every byte against its checksum. Exits with status 1 on damage."""
    from tilewright.checkpoint.inspection import find_damage, has_checksums
    from tilewright.checkpoint.opening import own_folder

    with naming_flags(context, path) as reword:
        hints = _hints(weights_key, optimizer_key, param_names)
        problems = list(map(reword, find_damage(path, hints, weights_only)))
        # Files that are damaged may not open at all.
        is_summed = own_folder(path) is not None if problems else has_checksums(path, hints)
    if as_json:
        print_json({"problems": problems, "checksums": is_summed})
    else:
        verdict = "all checksums match" if is_summed else "everything reads, but these files have no checksums"
        print("\n".join(map(printable, problems or [f"{path}: {verdict}"])))
    raise typer.Exit(1 if problems else 0)


@app.command()
def diff(
    context: typer.Context,
    first: Source,
    second: Source,
    weights_only: WeightsOnly = False,
    weights_key: WeightsKey = None,
    optimizer_key: OptimizerKey = None,
    param_names: ParamNames = None,
    as_json: Json = False,
) -> None:
    """Compare two checkpoints, of any formats, bit by bit. Exits with status 1 if they differ."""
    from tilewright.checkpoint.inspection import differences, entries
    from tilewright.checkpoint.opening import open_pair

    with naming_flags(context, first, second):
        hints = _hints(weights_key, optimizer_key, param_names)
        both = [entries(contents, weights_only) for contents in open_pair(first, second, hints)]
        found = list(differences(*both))
    if as_json:
        print_json({"differences": [each.place._asdict() | {"difference": each.what} for each in found]})
    elif found:
        print_table(["section", "key", "name", "difference"], [(*each.place, each.what) for each in found])
    else:
        print(f"all {len(both[0]):,} entries are the same")
    raise typer.Exit(1 if found else 0)


@app.command()
def convert(
    context: typer.Context,
    source: Source,
    target: Annotated[Path, typer.Argument(help="A FlexCheckpoint folder, or a .safetensors file for the weights.")],
    rules: Annotated[Path | None, typer.Option(metavar="FILE", help="Rules, one a line.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the plan, and write nothing.")] = False,
    reset_state: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN", help="New keys that get no optimizer state. Repeatable.")
    ] = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a target that Tilewright wrote.")] = False,
    weights_only: WeightsOnly = False,
    weights_key: WeightsKey = None,
    optimizer_key: OptimizerKey = None,
    param_names: ParamNames = None,
) -> None:
    """Write a checkpoint in another layout, one tensor at a time. Optimizer state follows its weights."""
    from tilewright.checkpoint.converting import Conversion
    from tilewright.checkpoint.errors import CheckpointError
    from tilewright.checkpoint.opening import holds_checkpoint, open_contents
    from tilewright.checkpoint.rules.parsing import parse_rules
    from tilewright.checkpoint.rules.patterns import PatternSet

    # The errors of these two repeat the user's own lines, which must not be reworded.
    parsed, reset = parse_rules(rules), PatternSet(reset_state, "--reset-state")
    with naming_flags(context, source, target) as reword:
        contents = open_contents(source, _hints(weights_key, optimizer_key, param_names))
        conversion = Conversion(contents, target, parsed, reset, weights_only)
        if dry_run:
            problems = [printable(reword(problem)) for problem in conversion.plan.problems]
            print(dataclasses.replace(conversion.plan, problems=problems))
            raise typer.Exit(1 if problems else 0)
        if holds_checkpoint(target) and not overwrite:
            raise CheckpointError(f"{target} exists. Choose a new path, or pass --overwrite")
        conversion.write()
    print(printable(f"wrote {'only the weights to ' if conversion.weights_only else ''}{target}"))


def _hints(weights_key: str | None, optimizer_key: str | None, param_names: Path | None) -> Hints:
    from tilewright.checkpoint.foreign import Hints
    from tilewright.checkpoint.rules.lines import read_text

    if param_names is None:
        return Hints(weights_key, optimizer_key)
    names = [line.strip() for line in read_text(param_names, "list of names").splitlines() if line.strip()]
    return Hints(weights_key, optimizer_key, names)


def _cells(row: dict[str, Any]) -> list[object]:
    cells = ["" if row[name] is None else row[name] for name in ("section", "key", "name", "dtype", "shape")]
    note = "hash table; parts: {parts}, layers: {layers}".format(**row["table"]) if "table" in row else ""
    return [*cells, note if row["tied_to"] is None else f"tied to {row['tied_to']}"]
