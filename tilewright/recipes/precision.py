"""Runs a recipe's model in the dtype that the settings ask for."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tilewright import nn
from tilewright.recipes.settings import Dtype, Engine, Settings


def in_dtype(model: torch.nn.Module, settings: Settings, device: torch.device) -> torch.nn.Module:
    """A module on the same float32 parameters."""
    if settings.dtype == Dtype.FLOAT32:
        return model
    dtype = getattr(torch, settings.dtype)
    if settings.engine == Engine.TILEWRIGHT:
        return _Widened(nn.MixedPrecision(model, dtype), contextlib.nullcontext)
    return _Widened(model, partial(torch.autocast, device.type, dtype))


class _Widened(torch.nn.Module):
    """Runs `module` inside `region()`, and gives float32 results, so that the loss is not summed in 16 bits."""

    def __init__(self, module: torch.nn.Module, region: Callable[[], Any]) -> None:
        super().__init__()
        self.module, self._region = module, region

    def forward(self, *inputs: Any) -> Any:
        with self._region():
            result = self.module(*inputs)
        return tuple(each.float() for each in result) if isinstance(result, tuple) else result.float()
