"""The list of commands, and how any of them ends."""

from __future__ import annotations

import errno
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import tilewright
from tilewright.cli import audit, bench, check, ckpt, gpu_report, interrupts, train, tune
from tilewright.cli.output import plain_notices, print_error, print_exception
from tilewright.common.errors import TilewrightError
from tilewright.common.text import printable

# Typer exports only this subclass of it.
_UsageError: Any = typer.BadParameter.__base__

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
app.command()(gpu_report.gpu_report)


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
        with interrupts.insisting(), plain_notices():
            raise SystemExit(_run(sys.argv[1:] if arguments is None else arguments))
    except SystemExit as ending:
        if ending.code == interrupts.INTERRUPTED:
            print_error("interrupted")
        raise
    except (TilewrightError, OSError) as error:
        # Anything else is a bug, and its traceback belongs in the report.
        if isinstance(error, OSError) and error.filename is None and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print_exception(error)
        raise SystemExit(1) from None


def _run(arguments: Sequence[str]) -> int:
    try:
        return app(arguments, prog_name="tilewright", standalone_mode=False) or 0
    except _UsageError as error:
        # The help of a command that got no arguments comes this way too, and must keep its lines.
        if not all(map(str.isprintable, arguments)):
            error.message = printable(error.message)
        error.show()
        return error.exit_code
