"""Batch normalisation, at the sizes of ResNet-18."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.bench.case import Setup, Workload, forward_and_backward
from tilewright.bench.contenders import IMAGE_FORMATS, function_contenders


@dataclass(frozen=True)
class Normalization:
    shape: tuple[int, int, int, int]
    activation: str | None = None
    training: bool = True

    @property
    def summary(self) -> str:
        mode = "training" if self.training else "evaluation"
        return f"{' x '.join(map(str, self.shape))}, {mode}" + (f", {self.activation}" if self.activation else "")

    def build(self, setup: Setup, grad: bool) -> Workload:
        channels = self.shape[1]
        inputs = [setup.randn(*shape, grad=grad) for shape in (self.shape, (channels,), (channels,))]
        # Contenders share these. A training call moves them, but its result does not depend on them.
        running = setup.randn(channels, scale=0.1), setup.randn(channels, scale=0.1).exp()

        def ours(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
            return tw.ops.batch_norm(x, *running, weight, bias, self.training, activation=self.activation)

        def theirs(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
            y = F.batch_norm(x, *running, weight, bias, self.training)
            return getattr(F, self.activation)(y, inplace=True) if self.activation else y

        contenders = function_contenders(ours, theirs, inputs, IMAGE_FORMATS)
        return Workload(contenders, bytes_moved=(5 if grad else 2) * inputs[0].nbytes)


NORMALIZATIONS = {
    "56x56": Normalization((16, 64, 56, 56)),
    "14x14-relu": Normalization((16, 256, 14, 14), "relu"),
    "eval": Normalization((16, 128, 28, 28), training=False),
}

CASES = [
    case
    for name, norm in NORMALIZATIONS.items()
    for case in forward_and_backward(f"batch_norm-{name}", norm.summary, norm.build)
]
