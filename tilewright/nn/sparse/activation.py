"""Activations of what is stored: a `VoxelTensor`'s features, or the entries of a COO or CSR tensor.

A dense tensor passes too, so that one of these can follow `GlobalAvgPool` or serve both halves of a model.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.ops import activations
from tilewright.ops.softmax import softmax
from tilewright.ops.sparse import VoxelTensor, unary
from tilewright.ops.sparse.softmax import softmax as sparse_softmax


def _activate(input: Any, of_dense: Callable[[Tensor], Tensor], of_sparse: Callable[[Tensor], Any]) -> Any:
    if isinstance(input, VoxelTensor):
        return input.replace_feature(of_dense(input.features))
    return of_sparse(input) if isinstance(input, Tensor) and input.layout != torch.strided else of_dense(input)


class ReLU(torch.nn.ReLU):
    """As in the other activations, `inplace` has no effect on a COO or CSR tensor."""

    takes_voxels = True

    def forward(self, input: Any) -> Any:
        return _activate(input, lambda x: activations.relu(x, self.inplace), unary.relu)


class ReLU6(torch.nn.ReLU6):
    takes_voxels = True

    def forward(self, input: Any) -> Any:
        return _activate(input, lambda x: activations.relu6(x, self.inplace), unary.relu6)


class LeakyReLU(torch.nn.LeakyReLU):
    takes_voxels = True

    def forward(self, input: Any) -> Any:
        slope = self.negative_slope
        return _activate(
            input, lambda x: activations.leaky_relu(x, slope, self.inplace), lambda x: unary.leaky_relu(x, slope)
        )


class Softmax(torch.nn.Softmax):
    """Over the channels of each site, or over the entries that a sparse tensor stores along `dim`."""

    dim: int
    takes_voxels = True

    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim)

    def forward(self, input: Any) -> Any:
        if isinstance(input, VoxelTensor) and self.dim not in (1, -1):
            raise ValueError(f"Softmax of a VoxelTensor is over its channels, so dim must be 1 or -1, not {self.dim}")
        return _activate(input, lambda x: softmax(x, self.dim), lambda x: sparse_softmax(x, self.dim))
