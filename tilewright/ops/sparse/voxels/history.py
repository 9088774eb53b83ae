"""The convolutions and poolings that led to a voxel tensor's sites, which an inverse convolution can undo."""

from __future__ import annotations

import torch

from tilewright.kernels.neighbours.launcher import Window
from tilewright.ops.sparse.voxels.sites import Sites


class Step:
    def __init__(self, source: Sites, window: Window, key: str | None) -> None:
        self.source = source
        self.window = window
        self.key = key

    def to(self, device: torch.device) -> Step:
        return Step(self.source.to(device), self.window, self.key)


History = tuple[Step, ...]


def split_at_undone(function: str, history: History, key: str | None) -> tuple[History, Step]:
    """The history that remains, and the step to undo. Steps of stride 1 are chosen only if there are no others."""
    places = list(range(len(history)))
    if key is None:
        places = [place for place in places if max(history[place].window.stride) > 1] or places
        if not places:
            raise RuntimeError(f"{function}: the input comes from no strided convolution that is not yet undone")
    elif not (places := [place for place in places if history[place].key == key]):
        known = [step.key for step in history if step.key is not None]
        raise RuntimeError(
            f"{function}: the input comes from no convolution with indice_key={key!r} that is not yet undone. "
            f"The keys that are left: {known}"
        )
    return history[: places[-1]], history[places[-1]]
