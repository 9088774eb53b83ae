"""The step from feature maps to a classifier."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.ops.checks import FLOAT_DTYPES
from tilewright.ops.formats import to_planes


class Flatten(torch.nn.Flatten):
    """Where a channels-last batch has to be copied, a tiled transposition does it."""

    def forward(self, input: Tensor) -> Tensor:
        joins_channels = self.start_dim in (0, 1, -4, -3) and self.end_dim in (3, -1)
        if joins_channels and input.dim() == 4 and input.dtype in FLOAT_DTYPES and input.layout == torch.strided:
            if input.is_contiguous(memory_format=torch.channels_last) and not input.is_contiguous():
                input = to_planes(input)
        return super().forward(input)
