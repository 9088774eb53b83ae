"""What a user tells us about a file that does not describe itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.checkpoint.errors import CheckpointError

ParamNames = Sequence[str] | Sequence[Sequence[str]] | Mapping[int, str]


@dataclass(frozen=True)
class Hints:
    """The two keys may be dotted paths into a nested file, and "" is the whole file.

    `param_names` names the parameters that an optimizer numbered: one list in the optimizer's order, one list for
    each optimizer, or a mapping from number to name.
    """

    weights_key: str | None = None
    optimizer_key: str | None = None
    param_names: ParamNames | None = None

    def refuse(self, path: Path, reason: str, *names: str) -> None:
        """Raises if any of the hints `names` was given."""
        if given := [f"{name}=" for name in names if getattr(self, name) is not None]:
            raise CheckpointError(f"{' and '.join(given)} cannot apply to {path}: {reason}")
