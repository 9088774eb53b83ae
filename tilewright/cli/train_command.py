"""Makes a recipe's command from its settings, so that all recipes share their flags."""

from __future__ import annotations

import dataclasses
import inspect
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


def add_recipe(app: typer.Typer, kind: type[Settings], summary: str, wording: Wording, **own_help: str) -> None:
    """Each field of `kind` becomes a flag. `own_help` describes `data` and the fields that the recipe adds."""

    def command(as_json: bool, **values: Any) -> None:
        try:
            settings = kind(**values)
        except ValueError as error:
            raise typer.BadParameter(printable(str(error))) from None
        _run(settings, wording, as_json)

    types, helps = get_type_hints(kind), SHARED_HELP | own_help
    metavars = METAVARS | {"data": wording.data_metavar}
    options = [
        _option(each.name, flag(each.name), types[each.name], each.default, helps[each.name], metavars.get(each.name))
        for each in dataclasses.fields(kind)
    ]
    options.append(_option("as_json", "--json", bool, False, "Print the result as one JSON object."))
    # Typer reads a command's flags from these two.
    command.__signature__ = inspect.Signature(options)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in options}
    app.command(kind.recipe_name, help=summary)(command)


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
