"""Softmax modules."""

from __future__ import annotations

import torch

from tilewright.nn.deferring import as_twin, is_foreign
from tilewright.ops.softmax import log_softmax, softmax


class Softmax(torch.nn.Softmax):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.Softmax, input)
        return softmax(input, self.dim, _stacklevel=5)


class LogSoftmax(torch.nn.LogSoftmax):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.LogSoftmax, input)
        return log_softmax(input, self.dim, _stacklevel=5)
