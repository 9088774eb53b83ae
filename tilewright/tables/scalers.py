"""Finds the `GradScaler` around an optimizer's step, for the rare steps in which ranks must correct it."""

from __future__ import annotations

import sys
import traceback
from typing import Any

import torch

from tilewright.runtime.torch_private import found_inf_per_device


def calling_scaler() -> torch.amp.GradScaler | None:
    """A scaler leaves no reference to itself on the optimizer, so only the call stack tells."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "step")
    callers = (frame.f_locals.get("self") for frame in frames)
    return next((each for each in callers if isinstance(each, torch.amp.GradScaler) and each.is_enabled()), None)


def report_overflow(optimizer: torch.optim.Optimizer) -> None:
    """Another rank's scaler is about to lower its scale. Gradients of different scales could not be averaged."""
    if (scaler := calling_scaler()) is not None:
        by_device: dict[Any, torch.Tensor] = found_inf_per_device(scaler, optimizer)
        by_device[torch.device("cpu")] = torch.ones((), device="cpu")
