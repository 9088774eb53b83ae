"""The steps of batch normalisation, one launch each, so that a collective can go between any two.

Inputs and gradients are (batch, channels, ...), and dense in one format, contiguous or channels-last. Tensors of one
value a channel are contiguous. Partial results are float64, (parts, fields, channels), and those of several inputs may
be concatenated before they are merged.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tilewright.kernels.dense.batch_norm import kernels
from tilewright.kernels.dense.batch_norm.tiles import batch_norm_tile, merge_tile
from tilewright.kernels.shared.activations import ACTIVATIONS
from tilewright.kernels.shared.sizes import accumulator_dtype, cdiv, index_type, multiples_of_8
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.launch import launch


class Transform(NamedTuple):
    """`activation((x - mean) / sqrt(variance + eps) * weight + bias)`."""

    mean: torch.Tensor
    variance: torch.Tensor
    weight: torch.Tensor | None
    bias: torch.Tensor | None
    eps: float
    activation: str | None = None


class RunningUpdate(NamedTuple):
    """The new running statistics, which are written, are the old ones moved by `momentum` towards the batch's."""

    old_mean: torch.Tensor
    old_variance: torch.Tensor
    new_mean: torch.Tensor
    new_variance: torch.Tensor
    momentum: float | torch.Tensor


class _Pass:
    """One launch over all of a tensor that is not empty."""

    def __init__(self, x: torch.Tensor, sums: bool) -> None:
        target, count, channels = target_of(x), x.numel(), x.shape[1]
        inner = count // (x.shape[0] * channels) if x.is_contiguous() else 1
        outer = count // (channels * inner)
        tile = batch_norm_tile(target, outer, channels, inner, x.element_size(), sums)
        self.parts = tile.parts(outer, inner)
        self._grid = (self.parts * cdiv(channels, tile.block[1]),)
        self._sizes = outer, channels, inner, tile.steps
        self._constants: dict[str, Any] = {
            "BLOCK": tile.block,
            "MULTIPLES_OF_8": multiples_of_8(target, channels, inner),
            "INDEX": index_type(x),
            "num_warps": tile.warps,
        }
        if sums:
            self._constants["FOLDS"] = target.is_cpu

    def launch(self, kernel: Any, *args: Any, **constants: Any) -> None:
        launch(kernel, self._grid, *args, *self._sizes, **constants, **self._constants)


def partial_moments(x: torch.Tensor) -> torch.Tensor:
    """The count, mean and biased variance of each part of each channel."""
    if not x.numel():
        return x.new_zeros((1, 3, x.shape[1]), dtype=torch.float64)
    over = _Pass(x, sums=True)
    partials = x.new_empty((over.parts, 3, x.shape[1]), dtype=torch.float64)
    over.launch(kernels.batch_norm_moments, x, partials)
    return partials


def combine_moments(partials: torch.Tensor) -> torch.Tensor:
    """The same moments as one part, which has the same shape on every rank."""
    whole = partials.new_empty((1, 3, partials.shape[2]))
    _merge(kernels.batch_norm_merge_moments, partials, *whole[0], *_update_arguments(None))
    return whole


def merge_moments(
    partials: torch.Tensor, dtype: torch.dtype, update: RunningUpdate | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The mean and biased variance of an input of this dtype."""
    mean, variance = _channel_pair(partials, dtype)
    _merge(kernels.batch_norm_merge_moments, partials, None, mean, variance, *_update_arguments(update))
    return mean, variance


def normalize(x: torch.Tensor, transform: Transform, out: torch.Tensor) -> None:
    if x.numel():
        activation = ACTIVATIONS[transform.activation] if transform.activation else None
        value, parameter = (activation.value, activation.parameter) if activation else (None, 0.0)
        _Pass(x, sums=False).launch(kernels.batch_norm_forward, x, out, *transform[:5], VALUE=value, P=parameter)


def partial_gradient_sums(grad: torch.Tensor, x: torch.Tensor, transform: Transform) -> torch.Tensor:
    """Each part's share of the weight's gradient and of the bias's."""
    if not x.numel():
        return x.new_zeros((1, 2, x.shape[1]), dtype=torch.float64)
    over = _Pass(x, sums=True)
    partials = x.new_empty((over.parts, 2, x.shape[1]), dtype=torch.float64)
    over.launch(kernels.batch_norm_gradient_sums, grad, x, partials, *transform[:5], **_derivative(transform))
    return partials


def merge_gradient_sums(partials: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients of the weight and the bias, for an input of this dtype. They are never 16-bit."""
    grad_weight, grad_bias = _channel_pair(partials, dtype)
    _merge(kernels.batch_norm_merge_sums, partials, grad_weight, grad_bias)
    return grad_weight, grad_bias


def input_gradient(
    grad: torch.Tensor,
    x: torch.Tensor,
    transform: Transform,
    sums: tuple[torch.Tensor, torch.Tensor] | None,
    count: int,
    out: torch.Tensor,
) -> None:
    """`sums` are merged over the `count` values that gave a channel's statistics, or None if those are constants."""
    if x.numel():
        arguments = grad, x, out, *(sums or (None, None)), 1 / count, *transform[:5]
        _Pass(x, sums=False).launch(kernels.batch_norm_input_gradient, *arguments, **_derivative(transform))


def _channel_pair(partials: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
    first = partials.new_empty(partials.shape[2], dtype=accumulator_dtype(dtype))
    return first, torch.empty_like(first)


def _merge(kernel: Any, partials: torch.Tensor, *args: Any) -> None:
    parts, _, channels = partials.shape
    tile = merge_tile(target_of(partials))
    grid = (cdiv(channels, tile.channels),)
    launch(kernel, grid, partials, *args, parts, channels, PARTS=tile.parts, CHANNELS=tile.channels)


def _update_arguments(update: RunningUpdate | None) -> tuple[Any, ...]:
    if update is None:
        return None, None, None, None, None, 0.0
    if isinstance(update.momentum, torch.Tensor):
        return *update, 0.0
    return *update[:4], None, update.momentum


def _derivative(transform: Transform) -> dict[str, Any]:
    if transform.activation is None:
        return {"VALUE": None, "BACKWARD": None, "P": 0.0}
    activation = ACTIVATIONS[transform.activation]
    value = activation.value if activation.saves_result else None
    return {"VALUE": value, "BACKWARD": activation.backward, "P": activation.parameter}
