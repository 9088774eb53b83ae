"""Makes a recipe's command from its settings, so that all recipes share their flags."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Annotated, Any, get_type_hints

import typer

from tilewright.cli.output import plain_notices, print_json
from tilewright.cli.train_output import Wording, print_result, progress_display
from tilewright.common.text import printable
from tilewright.recipes.settings import Settings, flag

SHARED_HELP = {
    "epochs": "Passes over the training data.",
    "batch_size": "Samples in a step, over all ranks.",
    "lr": "The first learning rate. It falls in a line to zero.",
    "seed": "Fixes the first weights and the order of batches.",
    "device": "cpu, cuda, cuda:N, or auto: a GPU if there is one.",
    "engine": "torch makes the same run on stock PyTorch.",
    "dtype": "What the model computes in. Weights and gradients stay float32.",
    "accumulate": "Split each batch into this many parts, and add up their gradients.",
    "compile": "Pass the model through torch.compile.",
    "nproc": "Processes that train together on this machine.",
    "checkpoint": "Save the run in this folder, as it goes and at its end.",
    "checkpoint_every": "Steps between saves. Left out: each epoch.",
    "resume": "Continue the run in --checkpoint, or start it if there is none yet.",
    "eval_only": "Test the weights in --checkpoint, and write nothing.",
}
METAVARS = {"accumulate": "N", "columns": "USER,ITEM,RATING", "checkpoint": "DIR", "checkpoint_every": "STEPS"}
METAVARS |= {"label": "COLUMN", "shuffle_buffer": "ROWS", "bottom_mlp": "WIDTHS", "top_mlp": "WIDTHS"}
METAVARS |= dict.fromkeys(["dense", "categorical", "ignore"], "COLUMNS")


@dataclasses.dataclass(frozen=True)
class Alternative:
    """Settings that a command takes in place of its usual ones, where `applies` to the options that were given.

    `subject` is what they are for, and `selector` is a flag that makes them apply.
    """

    kind: type[Settings]
    subject: str
    selector: str
    applies: Callable[[Mapping[str, Any]], bool]


def add_recipe(
    app: typer.Typer,
    kind: type[Settings],
    summary: str,
    wording: Wording,
    alternative: Alternative | None = None,
    **own_help: str,
) -> None:
    """Each field of `kind` becomes a flag. `own_help` describes `data` and the fields that the recipe adds."""

    def command(as_json: bool, **values: Any) -> None:
        given = {name: value for name, value in values.items() if value is not None}
        chosen = _choose(kind, alternative, given) if alternative else kind
        try:
            settings = chosen(**given)
        except ValueError as error:
            raise typer.BadParameter(printable(str(error))) from None
        _run(settings, wording, as_json)

    other_kind = alternative.kind if alternative else kind
    usual, other = _defaults_of(kind), _defaults_of(other_kind)
    types, helps = get_type_hints(other_kind) | get_type_hints(kind), SHARED_HELP | own_help
    metavars = METAVARS | {"data": wording.data_metavar}
    options = []
    for name in usual | other:
        default, description = usual.get(name), helps[name]
        if alternative and other.get(name) != default:
            shown = f"{default}, or {other[name]} for {alternative.subject}" if name in usual else other[name]
            default, description = None, f"{description}  [default: {shown}]"
        options.append(_option(name, flag(name), types[name], default, description, metavars.get(name)))
    options.append(_option("as_json", "--json", bool, False, "Print the result as one JSON object."))
    # Typer reads a command's flags from these two.
    command.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in options}
    app.command(kind.recipe_name, help=summary)(command)


def _defaults_of(kind: type[Settings]) -> dict[str, Any]:
    return {each.name: each.default for each in dataclasses.fields(kind)}


def _choose(usual: type[Settings], alternative: Alternative, given: Mapping[str, Any]) -> type[Settings]:
    applies = alternative.applies(given)
    chosen = alternative.kind if applies else usual
    if foreign := [name for name in given if name not in _defaults_of(chosen)]:
        if applies:
            raise typer.BadParameter(f"{flag(foreign[0])} is not for {alternative.subject}, and --data is read as one")
        raise typer.BadParameter(
            f"{flag(foreign[0])} is for {alternative.subject}; to read --data as one, give {alternative.selector}"
        )
    return chosen


def _option(
    name: str, spelling: str, kind: Any, default: object, description: str, metavar: str | None = None
) -> inspect.Parameter:
    annotation = Annotated[kind, typer.Option(spelling, metavar=metavar, help=description)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _run(settings: Settings, wording: Wording, as_json: bool) -> None:
    from tilewright.recipes.launch import speaks_for_the_run, train

    if not speaks_for_the_run():
        train(settings)
        return
    with progress_display(settings, quiet_in_logs=as_json) as listener:
        result = train(settings, listener, worker_setup=plain_notices)
    if as_json:
        findings = dataclasses.asdict(result)
        print_json(findings.pop("metrics") | findings | {"settings": dataclasses.asdict(settings)})
    else:
        print_result(result, settings, wording)
