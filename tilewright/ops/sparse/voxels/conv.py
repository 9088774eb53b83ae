"""Sparse convolutions. Weights are [Cout, *kernel, Cin], and bias and activation apply at the output's sites only."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.epilogue import keeps_input, operands
from tilewright.ops.library import between_graphs
from tilewright.ops.sparse.voxels.conv_operators import convolve
from tilewright.ops.sparse.voxels.grid import Sizes, checked_window
from tilewright.ops.sparse.voxels.history import History, extended, step_to_undo
from tilewright.ops.sparse.voxels.links import Wiring
from tilewright.ops.sparse.voxels.sites import Sites
from tilewright.ops.sparse.voxels.tensor import VoxelTensor, check_voxels, features_at

# The sites that are read, the output's sites and history, and the tables between them.
Route = tuple[Sites, Sites, History, Wiring]


def subm_conv2d(
    x: VoxelTensor, weight: Tensor, bias: Tensor | None = None, dilation: Sizes = 1, *, activation: str | None = None
) -> VoxelTensor:
    """A convolution of stride 1 with a centred kernel of odd sizes, at the input's own sites."""
    return _convolve("subm_conv2d", 2, x, weight, bias, activation, _route_submanifold, dilation)


def subm_conv3d(
    x: VoxelTensor, weight: Tensor, bias: Tensor | None = None, dilation: Sizes = 1, *, activation: str | None = None
) -> VoxelTensor:
    """A convolution of stride 1 with a centred kernel of odd sizes, at the input's own sites."""
    return _convolve("subm_conv3d", 3, x, weight, bias, activation, _route_submanifold, dilation)


def conv2d(
    x: VoxelTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    activation: str | None = None,
    indice_key: str | None = None,
) -> VoxelTensor:
    """As `torch.nn.functional.conv2d`, at each position whose window holds a site."""
    return _convolve("conv2d", 2, x, weight, bias, activation, _route_strided, stride, padding, dilation, indice_key)


def conv3d(
    x: VoxelTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    *,
    activation: str | None = None,
    indice_key: str | None = None,
) -> VoxelTensor:
    """As `torch.nn.functional.conv3d`, at each position whose window holds a site.

    `indice_key` only names it for `inverse_conv3d`.
    """
    return _convolve("conv3d", 3, x, weight, bias, activation, _route_strided, stride, padding, dilation, indice_key)


def inverse_conv3d(
    x: VoxelTensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    indice_key: str | None = None,
) -> VoxelTensor:
    """A transposed convolution, at the sites from which the latest strided layer that is not yet undone started.

    It takes that layer's stride, padding and dilation. `indice_key` chooses another layer by its name.
    """
    return _convolve("inverse_conv3d", 3, x, weight, bias, activation, _route_inverse, indice_key)


# Finding the table breaks the graph anyway, and tracing the rest would compile it anew for every layer.
@between_graphs
def _convolve(
    function: str,
    dims: int,
    x: VoxelTensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    route: Callable[..., Route],
    *settings: Any,
) -> VoxelTensor:
    check_voxels(function, x, dims)
    features, copy, bias = operands(function, x.features, weight, bias, activation)
    if weight.dim() != dims + 2 or weight.shape[-1] != features.shape[1]:
        raise RuntimeError(
            f"{function}: expected a weight of size [out_channels, {'kD, ' * (dims - 2)}kH, kW, {features.shape[1]}] "
            f"for an input of {features.shape[1]} channels, but got {list(weight.shape)}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(f"{function}: expected a bias of size [{weight.shape[0]}], but got {list(bias.shape)}")
    differentiable = torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (features, weight, bias)
    )
    read, sites, history, wiring = route(function, x, tuple(weight.shape[1:-1]), differentiable, *settings)
    if read is not x.sites:
        features = features_at(x.replace_feature(features), read)
    keep = keeps_input(activation, features, weight, bias)
    copy = None if copy is None else copy.flatten(1, -2)
    out = convolve(features, weight.flatten(1, -2), bias, copy, *wiring, activation, keep)[0]
    return VoxelTensor(out, sites=sites, history=history)


def _route_submanifold(
    function: str, x: VoxelTensor, kernel: Sequence[int], differentiable: bool, dilation: Sizes
) -> Route:
    window = checked_window(function, len(kernel), kernel, 1, 0, dilation)
    if not all(taps % 2 for taps in kernel):
        raise RuntimeError(f"{function}: the kernel's sizes must be odd, so that it has a centre, not {list(kernel)}")
    padding = tuple(taps // 2 * step for taps, step in zip(kernel, window.dilation, strict=True))
    return x.sites, x.sites, x.history, x.sites.submanifold(window._replace(padding=padding)).wiring(differentiable)


def _route_strided(function: str, x: VoxelTensor, kernel: Sequence[int], differentiable: bool, *settings: Any) -> Route:
    stride, padding, dilation, key = settings
    window = checked_window(function, len(kernel), kernel, stride, padding, dilation)
    if max(*window.kernel, *window.stride) == 1 and not any(window.padding) and key is None:
        # The sites stay as they are, and so do their tables.
        return _route_submanifold(function, x, kernel, differentiable, 1)
    sites, links = x.sites.strided(function, window)
    return x.sites, sites, extended(x.history, x.sites, window, key), links.wiring(differentiable)


def _route_inverse(
    function: str, x: VoxelTensor, kernel: Sequence[int], differentiable: bool, key: str | None
) -> Route:
    step = step_to_undo(function, x.history, key)
    read, links = step.source.strided(function, step.window)
    if kernel != step.window.kernel:
        raise RuntimeError(
            f"{function}: the kernel is {list(kernel)}, but that of the layer to undo is {list(step.window.kernel)}. "
            "indice_key chooses another layer, such as that of the other branch of a sum"
        )
    if read.grid != x.sites.grid:
        raise RuntimeError(
            f"{function}: the layer to undo gave the spatial_shape {list(read.grid.shape)}, but the input has "
            f"{list(x.spatial_shape)}. Undo the later layers first; indice_key names one of stride 1"
        )
    return read, step.source, step.before, links.wiring(differentiable, inverse=True)
