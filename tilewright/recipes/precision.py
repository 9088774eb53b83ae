"""Runs a recipe's model in the dtype that the settings ask for."""

from __future__ import annotations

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
        return _Widened(nn.MixedPrecision(model, dtype))
    return _Widened(_Autocast(model, device.type, dtype))


class _Widened(torch.nn.Module):
    """Gives float32 results, so that the loss is not summed in 16 bits."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Any) -> Any:
        result = self.module(*inputs)
        return tuple(each.float() for each in result) if isinstance(result, tuple) else result.float()


class _Autocast(torch.nn.Module):
    def __init__(self, module: torch.nn.Module, device_type: str, dtype: torch.dtype) -> None:
        super().__init__()
        self.module, self._region = module, (device_type, dtype)

    def forward(self, *inputs: Any) -> Any:
        with torch.autocast(*self._region):
            return self.module(*inputs)
