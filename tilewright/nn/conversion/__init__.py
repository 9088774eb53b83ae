"""Swaps our modules into an existing model."""

from __future__ import annotations

import torch

from tilewright.nn.conv import Conv1d, Conv2d
from tilewright.nn.linear import Linear

_PRODUCTS: dict[type, type] = {torch.nn.Linear: Linear, torch.nn.Conv1d: Conv1d, torch.nn.Conv2d: Conv2d}


def convert_products(model: torch.nn.Module) -> torch.nn.Module:
    """Only the linear and conv layers, in place and with nothing fused."""
    for module in model.modules():
        module.__class__ = _PRODUCTS.get(type(module), type(module))
    return model
