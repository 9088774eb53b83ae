"""The list of commands, and how any of them ends."""

from __future__ import annotations

import errno
from collections.abc import Sequence
from typing import Annotated

import typer

import tilewright
from tilewright.cli import audit, bench, check, ckpt, interrupts, train, tune
from tilewright.cli.output import print_error
from tilewright.runtime.errors import TilewrightError

# Without a markup mode, brackets in help texts and in users' arguments are shown as typed.
app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.add_typer(train.app, name="train")
app.add_typer(ckpt.app, name="ckpt")
app.command()(bench.bench)
app.command()(tune.tune)
app.command()(check.check)
app.command()(audit.audit)


def _show_version(requested: bool) -> None:
    if requested:
        print(f"tilewright {tilewright.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """PyTorch operators written once in Triton, for GPUs and CPUs."""


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        with interrupts.insisting():
            app(arguments, prog_name="tilewright")
    except SystemExit as ending:
        if ending.code == interrupts.INTERRUPTED:
            print_error("interrupted")
        raise
    except (TilewrightError, OSError) as error:
        # Anything else is a bug, and its traceback belongs in the report.
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print_error(str(error))
        raise SystemExit(1) from None
