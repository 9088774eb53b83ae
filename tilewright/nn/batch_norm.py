"""Batch normalisation layers."""

from __future__ import annotations

import torch

from tilewright.nn.batch_norm_handle import NormWithHandle
from tilewright.nn.fused_activation import Twin, WithActivation
from tilewright.ops.batch_norm import batch_norm
from tilewright.runtime.torch_private import NormBase


class Normalising(NormBase):
    activation: str | None

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.activated(input, self.activation)

    def activated(self, input: torch.Tensor, activation: str | None) -> torch.Tensor:
        """The layer, with this activation in place of its own."""
        self._check_input_dim(input)
        mean, variance, momentum = self._count_batch()
        of_batch = self.training or (mean is None and variance is None)
        return batch_norm(
            input, mean, variance, self.weight, self.bias, of_batch, momentum, self.eps, activation=activation
        )

    def _count_batch(self) -> tuple[torch.Tensor | None, torch.Tensor | None, float | torch.Tensor]:
        """The running mean and variance that this call reads or moves, and its momentum."""
        momentum: float | torch.Tensor = self.momentum or 0.0
        if self.training and not self.track_running_stats:
            return None, None, momentum
        if self.training and (batches := self.num_batches_tracked) is not None:
            batches.add_(1)
            if self.momentum is None:
                # As a tensor, it neither waits for a GPU nor breaks a compiled graph.
                momentum = batches.double().reciprocal()
        return self.running_mean, self.running_var, momentum


class BatchNormAct(WithActivation, NormWithHandle, Normalising):
    def _check_input_dim(self, input: torch.Tensor) -> None:
        self._twin._check_input_dim(self, input)  # type: ignore[attr-defined]


class BatchNorm1dAct(BatchNormAct):
    """A batch norm with an activation fused into it. It is what `BatchNorm1d(..., activation=...)` gives."""

    _twin = torch.nn.BatchNorm1d


class BatchNorm2dAct(BatchNormAct):
    """A batch norm with an activation fused into it. It is what `BatchNorm2d(..., activation=...)` gives."""

    _twin = torch.nn.BatchNorm2d


class BatchNorm3dAct(BatchNormAct):
    """A batch norm with an activation fused into it. It is what `BatchNorm3d(..., activation=...)` gives."""

    _twin = torch.nn.BatchNorm3d


class BatchNorm1d(Twin, Normalising, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`. With an activation, the result is a `BatchNorm1dAct`."""

    _sibling = BatchNorm1dAct


class BatchNorm2d(Twin, Normalising, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`. With an activation, the result is a `BatchNorm2dAct`."""

    _sibling = BatchNorm2dAct


class BatchNorm3d(Twin, Normalising, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`. With an activation, the result is a `BatchNorm3dAct`."""

    _sibling = BatchNorm3dAct
