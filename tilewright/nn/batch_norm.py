"""Batch normalisation layers."""

from __future__ import annotations

import sys
from typing import Any

import torch

from tilewright.ops.batch_norm import batch_norm
from tilewright.ops.checks import check_activation


class _ConversionGuard:
    """Torch's `convert_sync_batchnorm` offers no hook, but asks for `qconfig` just before it discards a layer.

    To any other caller the attribute is simply absent until it is set.
    """

    def __get__(self, layer: _BatchNorm | None, owner: type) -> Any:
        is_converting = sys._getframe(1).f_code.co_name == "convert_sync_batchnorm"
        if is_converting and layer is not None and (loss := layer._lost_in_torchs_layer()):
            raise TypeError(
                f"convert_sync_batchnorm would replace this {owner.__name__} with a layer that {loss}. "
                "Use tw.nn.sparse.SyncBatchNorm.convert_sync_batchnorm, which converts dense layers too"
            )
        raise AttributeError("qconfig")


class _BatchNorm(torch.nn.modules.batchnorm._BatchNorm):
    activation: str | None = None
    qconfig = _ConversionGuard()

    def __init__(self, num_features: int, *args: Any, activation: str | None = None, **options: Any) -> None:
        """The other arguments are torch's, which differ between its versions."""
        check_activation(type(self).__name__, activation)
        super().__init__(num_features, *args, **options)
        self.activation = activation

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

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", activation={self.activation!r}" if self.activation else "")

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

    def _lost_in_torchs_layer(self) -> str | None:
        return f"has no activation={self.activation!r}" if self.activation else None


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d`, with an optional activation fused into it."""


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d`, with an optional activation fused into it."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d`, with an optional activation fused into it."""
