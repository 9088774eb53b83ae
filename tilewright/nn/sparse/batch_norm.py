"""Batch normalisation over the active sites, of one process or of all ranks."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.nn import batch_norm as dense
from tilewright.nn.batch_norm_handle import Handle
from tilewright.ops.sparse import VoxelTensor
from tilewright.ops.sync_batch_norm import sync_batch_norm
from tilewright.runtime.torch_private import BatchNormBase
from tilewright.tables.sharded.collectives import has_process_group


class BatchNorm(dense.BatchNorm1dAct):
    """`BatchNorm1d` on the features of a `VoxelTensor`, or on a dense tensor. It takes any number of sites."""

    takes_voxels = True

    def __init__(self, num_features: int, *args: Any, activation: str | None = None, **options: Any) -> None:
        super().__init__(num_features, *args, activation=activation, **options)

    def forward(self, input: Any) -> Any:
        return self.activated(input, self.activation)

    def activated(self, input: Any, activation: str | None) -> Any:
        if isinstance(input, VoxelTensor):
            return input.replace_feature(self._normalize(input.features, activation))
        if not isinstance(input, Tensor) or input.layout != torch.strided:
            is_sparse = isinstance(input, Tensor)
            kind = "a sparse one; see VoxelTensor.from_sparse_coo" if is_sparse else type(input).__name__
            raise TypeError(f"{type(self).__name__} takes a VoxelTensor or a dense tensor, not {kind}")
        return self._normalize(input, activation)

    def _lost_in_torchs_layer(self) -> str:
        return "takes no voxels" + (f" and {super()._lost_in_torchs_layer()}" if self.activation else "")

    def _group(self) -> Any:
        """The ranks that share their statistics in training, if there are several."""
        return None

    def _normalize(self, x: Tensor, activation: str | None) -> Tensor:
        self._check_input_dim(x)
        of_batch = self.training or self.running_mean is None
        group = self._group() if self.training else None
        # BatchNorm1d refuses a single value, but how many sites reach a layer is not the user's choice.
        if group is None and not (of_batch and x.numel() == x.shape[1]):
            return super().activated(x, activation)
        mean, variance, momentum = self._count_batch()
        return sync_batch_norm(x, mean, variance, self.weight, self.bias, momentum, self.eps, activation, group)


class SyncBatchNorm(BatchNorm):
    """`BatchNorm` by the statistics of all ranks' sites. In training, each rank must run it forward and backward."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype, **options)
        self.process_group = process_group

    @classmethod
    def convert_sync_batchnorm(cls, module: torch.nn.Module, process_group: Any = None) -> torch.nn.Module:
        """Makes every batch norm in `module`, sparse or dense, one of these, and returns `module`.

        The layers stay the same objects, with their parameters, hooks and activations.
        """
        layers = {name: each for name, each in module.named_modules() if _is_batch_norm(each)}
        for name, layer in layers.items():
            if not isinstance(layer, cls) and type(layer) not in _CONVERTIBLE:
                raise TypeError(
                    f"convert_sync_batchnorm: {name or 'the module'} is a {type(layer).__name__}, "
                    "whose own behaviour would be lost. Replace it yourself"
                )
        for layer in layers.values():
            if not isinstance(layer, cls):
                activation = layer.activation if isinstance(layer, dense.BatchNormAct) else None
                layer.__class__ = cls
                layer.__setstate__({"activation": activation})
            layer.process_group = process_group
        return module

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2:
            raise ValueError(f"expected at least 2D input (got {input.dim()}D input)")

    def _group(self) -> Any:
        if not has_process_group():
            return None
        group = dist.group.WORLD if self.process_group is None else self.process_group
        return group if dist.get_world_size(group) > 1 else None


def _is_batch_norm(module: torch.nn.Module) -> bool:
    return isinstance(module, BatchNormBase | dense.BatchNormAct) and not isinstance(module, Handle)


_CONVERTIBLE = (
    BatchNorm,
    torch.nn.SyncBatchNorm,
    *(getattr(home, f"BatchNorm{axes}d") for home in (torch.nn, dense) for axes in (1, 2, 3)),
    *(getattr(dense, f"BatchNorm{axes}dAct") for axes in (1, 2, 3)),
)
