"""What the file of tuned tiles holds, as one device sees it."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from tilewright.kernels.tiling import tuned, tuned_file
from tilewright.runtime.targets import Target


def review(path: Path, target: Target) -> list[dict[str, Any]]:
    """Each entry with a `status`: in use, other hardware, or ignored and why."""
    reviewed, keys = [], set()
    # Of two entries for one key, the later counts.
    for entry in reversed(tuned_file.read(path)):
        status = "other hardware"
        if not tuned.is_foreign(entry, target):
            try:
                key, _ = tuned.parse(entry, target)
                status = "ignored: a later entry has the same problem" if key in keys else "in use"
                keys.add(key)
            except tuned_file.TunedTilesError as error:
                status = f"ignored: {error}"
        facts = entry if isinstance(entry, dict) else {}
        reviewed.append(
            {name: facts.get(name) for name in ("hardware", "choice", "problem", "tile")} | {"status": status}
        )
    return reviewed[::-1]
