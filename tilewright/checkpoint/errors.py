"""The one error of this package, and the ways of wording and collecting it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

from tilewright.common.errors import TilewrightError

_MOST_LISTED = 50


class CheckpointError(TilewrightError):
    """A checkpoint could not be saved, read or loaded. `problems` has every cause that was found."""

    def __init__(self, message: str, problems: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.problems = list(problems) or [message]


def refusal(heading: str, problems: Sequence[str]) -> CheckpointError:
    """One error for all of `problems`."""
    lines = [f"{heading}:", *(f"  {problem}" for problem in problems[:_MOST_LISTED])]
    if len(problems) > _MOST_LISTED:
        lines.append(f"  and {len(problems) - _MOST_LISTED} more")
    return CheckpointError("\n".join(lines), problems)


@contextlib.contextmanager
def reported(heading: str) -> Iterator[None]:
    """Turns any other error into a CheckpointError whose message begins with `heading`."""
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:
        raise CheckpointError(f"{heading}: {type(error).__name__}: {error}") from error


def problems_of(checks: Iterable[Callable[[], object]]) -> list[str]:
    """Runs every check, even after one has failed."""
    problems = []
    for check in checks:
        try:
            check()
        except CheckpointError as error:
            problems += error.problems
    return problems


def listed(keys: Iterable[object], most: int = 20) -> str:
    names = [repr(key) for key in keys]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return (", ".join(names[:most]) or "none") + more
