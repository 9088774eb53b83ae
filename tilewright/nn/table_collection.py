"""Many embedding tables, looked up together."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


class TableCollection(torch.nn.ModuleDict):
    """A `ModuleDict` of tables that is called with a dict of features, and returns a dict of their results."""

    def forward(self, features: Mapping[str, Any]) -> dict[str, Tensor]:
        return {name: self[name](*(each if isinstance(each, tuple) else (each,))) for name, each in features.items()}
