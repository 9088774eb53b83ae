"""The step from feature maps to a classifier."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.kernels.shared.layout import prefers_channels_last
from tilewright.nn.deferring import as_twin, is_foreign
from tilewright.ops.formats import to_planes


class Flatten(torch.nn.Flatten):
    """Where a channels-last batch has to be copied, a tiled transposition does it."""

    def forward(self, input: Tensor) -> Tensor:
        if is_foreign(self, input):
            return as_twin(self, torch.nn.Flatten, input)
        joins_channels = input.dim() == 4 and self.start_dim in (0, 1, -4, -3) and self.end_dim in (3, -1)
        # With one channel or one pixel, torch's result may be a view.
        if joins_channels and prefers_channels_last(input) and input.shape[1] > 1 and input.shape[2:].numel() > 1:
            input = to_planes(input)
        return super().forward(input)
