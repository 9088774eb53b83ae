"""The one error of this package, and the wording of a refusal."""

from __future__ import annotations

from collections.abc import Sequence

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
