"""Dropout."""

from __future__ import annotations

import torch

from tilewright.nn.deferring import as_twin, is_foreign
from tilewright.ops.dropout import dropout


class Dropout(torch.nn.Dropout):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.Dropout, input)
        return dropout(input, self.p, self.training, self.inplace)
