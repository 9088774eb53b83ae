"""A bar chart of our speed against each case's fastest peer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path

from tilewright.bench.report import CaseReport
from tilewright.bench.runner import Environment
from tilewright.cases.workload import BenchError

FASTER_COLOUR = "#2a7ab0"
SLOWER_COLOUR = "#d9822b"
FILE_TYPES = (".png", ".svg", ".pdf")


def check_can_plot(path: Path) -> None:
    """Better to fail now than after minutes of timing."""
    try:
        import matplotlib  # noqa: F401
    except ImportError:
        raise BenchError("--plot needs matplotlib; install it with `pip install matplotlib`") from None
    if path.suffix.lower() not in FILE_TYPES:
        raise BenchError(f"cannot draw {path}: its name must end in {', '.join(FILE_TYPES)}")
    if not path.parent.is_dir():
        raise BenchError(f"cannot write {path}: there is no folder {path.parent}")


def plot_ratios(reports: Sequence[CaseReport], environment: Environment, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [(each.case.name, each.ratio_to(peer), peer.label) for each in reports if (peer := each.fastest_peer)]
    if not rows:
        raise BenchError(f"nothing to draw in {path}: no case was timed against a peer")
    names, ratios, _ = zip(*rows, strict=True)
    figure = Figure(figsize=(9, 1.4 + 0.27 * len(rows)), dpi=150, layout="constrained")
    axes = figure.subplots()
    # In doublings, half the speed is as long a bar as twice the speed.
    doublings = [math.log2(ratio) for ratio in ratios]
    bars = axes.barh(names, doublings, color=[FASTER_COLOUR if ratio >= 1 else SLOWER_COLOUR for ratio in ratios])
    axes.bar_label(bars, [f"{ratio:.2f}x {peer}" for _, ratio, peer in rows], padding=4, fontsize=8)

    low, high = min(0, *doublings), max(0, *doublings)
    room_for_labels = 0.3 * max(high - low, 1)
    ticks = range(math.floor(low), math.ceil(high) + 1)
    axes.set_xticks(ticks, [f"{2.0**tick:g}x" for tick in ticks])
    axes.set_xlim(low - room_for_labels, high + room_for_labels)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.axvline(0, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0, labelsize=9)
    axes.set_xlabel("Tilewright's speed over that of the fastest peer")
    axes.set_title(f"{environment.hardware}, {environment.dtype}, torch {environment.versions['torch']}", fontsize=10)
    try:
        figure.savefig(path)
    except OSError as error:
        raise BenchError(f"cannot write {path}: {error.strerror}") from None
