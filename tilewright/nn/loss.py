"""Loss modules."""

from __future__ import annotations

import torch

from tilewright.nn.deferring import as_twin, is_foreign
from tilewright.ops.cross_entropy import cross_entropy


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.CrossEntropyLoss, input, target)
        return cross_entropy(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )
