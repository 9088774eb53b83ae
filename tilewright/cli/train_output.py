"""What `tilewright train` shows people: progress on stderr, then the result."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import rich.progress
from rich.text import Text

from tilewright.cli.output import console
from tilewright.common.text import printable
from tilewright.recipes.events import Event, Listener, Loaded, Result, Resumed
from tilewright.recipes.settings import Settings


@dataclass(frozen=True)
class Wording:
    """What a recipe's samples are called, and the label and format of each of its metrics."""

    samples: str
    metrics: Mapping[str, tuple[str, str]]
    data_metavar: str = "DIR"


@contextlib.contextmanager
def progress_display(settings: Settings, *, quiet_in_logs: bool) -> Iterator[Listener]:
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
    epochs, epochs_logged = settings.epochs, 0

    def show(event: Event) -> None:
        nonlocal epochs_logged
        if isinstance(event, Loaded):
            # At once, so that nobody waits for a run on the wrong columns.
            if screen.is_interactive or not quiet_in_logs:
                screen.print(printable(f"read {event.description}"))
            return
        epochs_done = event.step * epochs // event.steps
        if isinstance(event, Resumed):
            epochs_logged = epochs_done
            screen.print(printable(_resumption(event, settings)))
            return
        status = f"epoch {event.epoch}/{epochs}  loss {event.loss:.4f}"
        bar.update(task, description=status, completed=event.step, total=event.steps)
        if epochs_done > epochs_logged and not screen.is_interactive and not quiet_in_logs:
            epochs_logged = epochs_done
            filled = "#" * (20 * event.step // event.steps)
            screen.print(f"epoch {epochs_done}/{epochs}  loss {event.loss:.4f}  [{filled:<20}]")

    with bar if screen.is_interactive else contextlib.nullcontext():
        yield show


def _resumption(event: Resumed, settings: Settings) -> str:
    if event.step == 0:
        return f"no checkpoint in {settings.checkpoint} yet; starting afresh"
    if event.step == event.steps:
        return f"the run in {settings.checkpoint} has finished; testing its weights"
    return f"resuming the run in {settings.checkpoint} after step {event.step:,} of {event.steps:,}"


def print_result(result: Result, settings: Settings, wording: Wording) -> None:
    screen = console()
    trained = result.samples_per_second is not None
    ranks = f", {result.ranks} ranks" if result.ranks > 1 else ""
    engine = f"{settings.engine}, compiled," if settings.compile and trained else settings.engine
    work = f"Trained on {result.train_samples:,} {wording.samples}"
    if not trained:
        work = f"Tested the weights of step {result.loaded_steps:,}"
    screen.print(f"{work} with {engine} on {result.device} ({result.hardware}{ranks})")
    if result.data_description:
        screen.print(Text(f"Data           {printable(result.data_description)}"))
    for name, value in result.metrics.items():
        label, spec = wording.metrics[name]
        figure = (format(value, spec), "bold green")
        screen.print(Text.assemble(f"{label:<14} ", figure, f" of {result.test_samples:,} {wording.samples}"))
    if trained:
        speed = (f"{result.samples_per_second:,.0f} samples/s", "bold")
        timing = f" ({result.seconds:.1f} s, after {result.warm_up_seconds:.1f} s of warm-up)"
        screen.print(Text.assemble("Speed          ", speed, timing))
    if trained and settings.checkpoint:
        screen.print(
            f"Checkpoint     {printable(str(settings.checkpoint))} ({result.checkpoint_seconds:.1f} s of saving)"
        )
