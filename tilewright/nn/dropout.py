"""Dropout."""

from __future__ import annotations

import torch

from tilewright.ops.dropout import dropout


class Dropout(torch.nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p, self.training, self.inplace)
