"""`tilewright train`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import rich.progress
import typer
from rich.text import Text

from tilewright.cli.output import console, print_json
from tilewright.recipes.settings import Engine, MemoryFormat, Settings

if TYPE_CHECKING:
    from tilewright.recipes.training import Progress, ProgressListener, Result

DEFAULTS = Settings()

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Train a model on Tilewright's kernels.")


@app.command()
def mnist(
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="An MNIST-format folder. Left out: the 5,000 shipped digits.")
    ] = None,
    epochs: Annotated[int, typer.Option(help="Passes over the training images.")] = DEFAULTS.epochs,
    batch_size: Annotated[int, typer.Option(help="Images in a step, over all ranks.")] = DEFAULTS.batch_size,
    lr: Annotated[float, typer.Option(help="The first learning rate. It falls in a line to zero.")] = DEFAULTS.lr,
    momentum: Annotated[float, typer.Option(help="SGD's momentum.")] = DEFAULTS.momentum,
    seed: Annotated[int, typer.Option(help="Fixes the first weights and the order of batches.")] = DEFAULTS.seed,
    device: Annotated[str, typer.Option(help="cpu, cuda, cuda:N, or auto: a GPU if there is one.")] = DEFAULTS.device,
    engine: Annotated[Engine, typer.Option(help="torch makes the same run on stock PyTorch.")] = DEFAULTS.engine,
    memory_format: Annotated[
        MemoryFormat, typer.Option(help="Layout of the feature maps, on either engine.")
    ] = DEFAULTS.memory_format,
    compile_model: Annotated[bool, typer.Option("--compile", help="Pass the model through torch.compile.")] = False,
    nproc: Annotated[int, typer.Option(help="Processes that train with DistributedDataParallel.")] = DEFAULTS.nproc,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
) -> None:
    """Train a small CNN on handwritten digits, then report its test accuracy and speed."""
    try:
        settings = Settings(
            data=data,
            epochs=epochs,
            batch_size=batch_size,
            lr=lr,
            momentum=momentum,
            seed=seed,
            device=device,
            engine=engine,
            memory_format=memory_format,
            compile=compile_model,
            nproc=nproc,
        )
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None

    from tilewright.recipes.mnist import speaks_for_the_run, train_mnist

    if not speaks_for_the_run():
        train_mnist(settings)
        return
    with _progress_display(settings.epochs, quiet_in_logs=as_json) as on_progress:
        result = train_mnist(settings, on_progress)
    if as_json:
        print_json(dataclasses.asdict(result) | {"settings": dataclasses.asdict(settings)})
    else:
        _print_result(result, settings)


@contextlib.contextmanager
def _progress_display(epochs: int, *, quiet_in_logs: bool) -> Iterator[ProgressListener]:
    """A live bar on a terminal. A log gets one line of it for each epoch."""
    screen = console(stderr=True)
    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn(),
        rich.progress.TimeRemainingColumn(),
        console=screen,
        transient=True,
        redirect_stdout=False,
        refresh_per_second=4,
    )
    task = bar.add_task("preparing", total=None)
    epochs_logged = 0

    def show(progress: Progress) -> None:
        nonlocal epochs_logged
        status = f"epoch {progress.epoch}/{epochs}  loss {progress.loss:.4f}"
        bar.update(task, description=status, completed=progress.step, total=progress.steps)
        epochs_done = progress.step * epochs // progress.steps
        if epochs_done > epochs_logged and not screen.is_interactive and not quiet_in_logs:
            epochs_logged = epochs_done
            filled = "#" * (20 * progress.step // progress.steps)
            screen.print(f"epoch {epochs_done}/{epochs}  loss {progress.loss:.4f}  [{filled:<20}]")

    with bar if screen.is_interactive else contextlib.nullcontext():
        yield show


def _print_result(result: Result, settings: Settings) -> None:
    screen = console()
    ranks = f", {result.ranks} ranks" if result.ranks > 1 else ""
    engine = f"{settings.engine}, compiled," if settings.compile else settings.engine
    screen.print(
        f"Trained on {result.train_samples:,} images with {engine} on {result.device} ({result.hardware}{ranks})"
    )
    accuracy = Text(f"{result.accuracy:.2%}", style="bold green")
    screen.print(Text.assemble("Test accuracy  ", accuracy, f" of {result.test_samples:,} images"))
    speed = Text(f"{result.samples_per_second:,.0f} samples/s", style="bold")
    timing = f" ({result.seconds:.1f} s, after {result.warm_up_seconds:.1f} s of warm-up)"
    screen.print(Text.assemble("Speed          ", speed, timing))
