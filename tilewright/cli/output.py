"""Results go to stdout, progress and errors to stderr. No text is ever read as rich markup."""

from __future__ import annotations

import json
import sys
from typing import Any

from rich.console import Console


def console(*, stderr: bool = False, quiet: bool = False) -> Console:
    return Console(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


def print_json(document: Any) -> None:
    print(json.dumps(document, allow_nan=False, default=str))


def print_error(message: str) -> None:
    print(f"tilewright: {message}", file=sys.stderr)
