"""Pooling and resizing. PyTorch sends pooling in one dimension through that in two."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.dense.pooling.geometry import Sliding
from tilewright.kernels.shared.layout import prefers_channels_last
from tilewright.ops import pooling_operators as operators
from tilewright.ops.interpolate import resize
from tilewright.ops.pooling import checked_sliding
from tilewright.serving.registry import SLOWER, require, require_floats, require_size, require_valid, serves

Sizes = Sequence[int]


def _check(axes: int, x: Tensor) -> None:
    require_size("pooling", x.numel())
    require_floats(x)
    require(x.dim() == axes + 2, "no batch")


def _sliding(axes: int, x: Tensor, *settings: Any) -> Sliding:
    _check(axes, x)
    return checked_sliding("pool", axes, x, *settings)


def _layout(grad: Tensor, x: Tensor, pooled: Sizes) -> tuple[Sizes, bool]:
    require_floats(x, grad)
    require_valid(grad.shape == (*x.shape[:2], *pooled))
    return x.shape[2:], prefers_channels_last(x)


def _max_pool(
    axes: int, x: Tensor, kernel: Sizes, stride: Sizes = (), padding: Any = 0, dilation: Any = 1, ceil: bool = False
) -> tuple[Tensor, Tensor]:
    sliding = _sliding(axes, x, kernel, stride, padding, dilation, ceil)
    return (operators.max_pool2d if axes == 2 else operators.max_pool3d)(x, *sliding, torch.int64)


def _max_pool_backward(axes: int, grad: Tensor, x: Tensor, *rest: Any) -> Tensor:
    *settings, indices = rest
    sliding = _sliding(axes, x, *settings)
    require_valid(indices.shape == grad.shape and indices.dtype == torch.int64)
    return operators.max_pool_backward(grad, *_layout(grad, x, sliding.pooled(x.shape)), indices, *sliding)


def _averaging(
    axes: int, x: Tensor, kernel: Sizes, stride: Sizes = (), padding: Any = 0, ceil: bool = False,
    count_padding: bool = True, divisor: int | None = None,
) -> tuple[Sliding, bool, int | None]:  # fmt: skip
    sliding = _sliding(axes, x, kernel, stride, padding, 1, ceil)
    require_valid(divisor != 0)
    if axes == 3:
        require_valid(
            x.itemsize > 2 and all(size >= taps for size, taps in zip(x.shape[2:], sliding.kernel, strict=True))
        )
    return sliding, count_padding, divisor


def _avg_pool(axes: int, x: Tensor, *settings: Any) -> Tensor:
    sliding, *counting = _averaging(axes, x, *settings)
    y = (operators.avg_pool2d if axes == 2 else operators.avg_pool3d)(x, *sliding, *counting)
    return y if axes == 2 else y.contiguous()


def _avg_pool_backward(axes: int, grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
    sliding, *counting = _averaging(axes, x, *settings)
    sizes, channels_last = _layout(grad, x, sliding.pooled(x.shape))
    return operators.avg_pool_backward(grad, sizes, channels_last and axes == 2, *sliding, *counting)


for _axes in (2, 3):
    serves(f"max_pool{_axes}d_with_indices")(partial(_max_pool, _axes))
    serves(f"max_pool{_axes}d_with_indices_backward")(partial(_max_pool_backward, _axes))
    serves(f"avg_pool{_axes}d")(partial(_avg_pool, _axes))
    serves(f"avg_pool{_axes}d_backward")(partial(_avg_pool_backward, _axes))


@serves("_adaptive_avg_pool2d")
def adaptive_avg_pool(x: Tensor, pooled: Sizes) -> Tensor:
    _check(2, x)
    require_valid(len(pooled) == 2 and min(pooled) > 0)
    return operators.adaptive_avg_pool2d(x, pooled)


@serves("_adaptive_avg_pool2d_backward")
def adaptive_avg_pool_backward(grad: Tensor, x: Tensor) -> Tensor:
    _check(2, x)
    require_valid(grad.dim() == 4 and grad.numel())
    return operators.adaptive_avg_pool2d_backward(grad, *_layout(grad, x, grad.shape[2:]), grad.shape[2:])


def _resized(axes: int, mode: str, x: Tensor, sizes: Sizes, options: Sequence[Any], transposed: bool) -> Tensor:
    """`options` are `align_corners`, if the mode is linear, and then the factors that were given."""
    align_corners, *factors = options if mode == "linear" else (False, *options)
    require_valid(x.dim() == axes + 2 and len(sizes) == axes and min(sizes) > 0)
    require_size("resizing", max(x.numel(), x.shape[:2].numel() * torch.Size(sizes).numel()) if x.numel() else 0)
    require_floats(x)
    require(not (prefers_channels_last(x) and x.shape[1] >= 32 and (mode != "linear" or x.itemsize > 2)), SLOWER)
    given = [each for each in factors if each is not None]
    require(len(given) in (0, axes), "a factor for only some axes")
    if mode != "linear":
        inputs, outputs = (sizes, x.shape[2:]) if transposed else (x.shape[2:], sizes)
        require(_is_settled(x, inputs, outputs, given), "PyTorch's kernels differ on which pixel is nearest")
    if axes > 1:
        return resize(x, sizes, given or None, mode, align_corners, transposed, prefers_channels_last(x))
    image = x.unsqueeze(2)
    return resize(image, [1, *sizes], [1.0, *given] if given else None, mode, align_corners, transposed, False).squeeze(
        2
    )


def _is_settled(x: Tensor, inputs: Sizes, outputs: Sizes, factors: Sequence[float]) -> bool:
    """Some ignore a fractional factor that keeps or doubles a size, and some round positions in float64."""
    if x.dtype == torch.float64:
        return not any(factor % 1 for factor in factors) and not any(map(operator.mod, outputs, inputs))
    return not any(
        factor % 1 and size in (own, 2 * own) for own, size, factor in zip(inputs, outputs, factors, strict=False)
    )


def _upsample(axes: int, mode: str, x: Tensor, sizes: Sizes, *options: Any) -> Tensor:
    return _resized(axes, mode, x, sizes, options, False)


def _upsample_backward(axes: int, mode: str, grad: Tensor, sizes: Sizes, shape: Sizes, *options: Any) -> Tensor:
    require_valid(grad.shape == (*shape[:2], *sizes))
    return _resized(axes, mode, grad, shape[2:], options, True)


for _axes, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    for _name, _mode in (
        (f"upsample_nearest{_axes}d", "nearest"),
        (f"_upsample_nearest_exact{_axes}d", "nearest-exact"),
        (f"upsample_{_linear}{_axes}d", "linear"),
    ):
        serves(_name)(partial(_upsample, _axes, _mode))
        serves(f"{_name}_backward")(partial(_upsample_backward, _axes, _mode))
