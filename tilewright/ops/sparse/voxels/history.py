"""The convolutions and poolings that led to a voxel tensor's sites, which an inverse convolution can undo."""

from __future__ import annotations

import torch

from tilewright.kernels.sparse.voxels.neighbours import Window
from tilewright.ops.sparse.voxels.sites import Sites


class Step:
    """`before` is the history of the layer's input. A history lists all of a step's `before` ahead of the step."""

    def __init__(self, before: History, source: Sites, window: Window, key: str | None) -> None:
        self.before = before
        self.source = source
        self.window = window
        self.key = key


History = tuple[Step, ...]


def extended(history: History, source: Sites, window: Window, key: str | None) -> History:
    return *history, Step(history, source, window, key)


def joined(*histories: History) -> History:
    """Where branches meet. The first longest history comes last. Steps of the others can still be undone by key."""
    main: History = ()
    for history in histories:
        main, side = (history, main) if len(history) > len(main) else (main, history)
        if not all(step in main for step in side):
            main = (*side, *[step for step in main if step not in side])
    return main


def moved(history: History, device: torch.device) -> History:
    steps: dict[Step, Step] = {}
    for step in history:
        steps[step] = Step(tuple(steps[each] for each in step.before), step.source.to(device), step.window, step.key)
    return tuple(steps.values())


def step_to_undo(function: str, history: History, key: str | None) -> Step:
    """Steps of stride 1 are chosen only if there are no others."""
    if key is None:
        steps = [step for step in history if max(step.window.stride) > 1] or list(history)
        if not steps:
            raise RuntimeError(f"{function}: the input comes from no strided convolution that is not yet undone")
    elif not (steps := [step for step in history if step.key == key]):
        known = [step.key for step in history if step.key is not None]
        raise RuntimeError(
            f"{function}: the input comes from no convolution with indice_key={key!r} that is not yet undone. "
            f"The keys that are left: {known}"
        )
    return steps[-1]
