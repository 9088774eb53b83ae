"""Layer, group and batch norm. PyTorch keeps a mean and an inverse deviation for backward, in the parameters' dtype."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.kernels.dense.norm import batch
from tilewright.kernels.dense.norm.groups import group_norm_backward, group_norm_forward
from tilewright.kernels.dense.norm.rows import row_norm_backward, row_norm_forward
from tilewright.kernels.shared.layout import prefers_channels_last
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.serving.registry import is_dense, require, require_floats, require_size, require_valid, serves

Results = tuple[Tensor | None, ...]


def _parameters_dtype(x: Tensor, shape: Sequence[int], *parameters: Tensor | None) -> torch.dtype:
    """Also checks the input. The parameters of a 16-bit input may be float32."""
    require_size("norm", x.numel())
    require_floats(x)
    given = [each for each in parameters if each is not None]
    if not given:
        return x.dtype
    require_floats(*given)
    require(given[0].dtype in (x.dtype, accumulator_dtype(x.dtype)), "mixed dtypes")
    require_valid(all(each.shape == tuple(shape) for each in given))
    return given[0].dtype


def _statistics(x: Tensor, mean: Tensor, rstd: Tensor, shape: Sequence[int], axis: int) -> Tensor:
    """As our kernels keep them, with all of the mean in the pivot."""
    planes = rstd.reshape(shape), mean.reshape(shape), mean.new_zeros(shape)
    return torch.stack(planes, axis).to(accumulator_dtype(x.dtype))


@serves("native_layer_norm")
def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Results:
    dtype, dims = _parameters_dtype(x, shape, weight, bias), len(shape)
    require_valid(dims and x.shape[-dims:] == tuple(shape))
    y, _, statistics = row_norm_forward(x, None, weight, bias, dims, eps, True, x.dtype)
    scale, pivot, shift = statistics.view(3, *x.shape[:-dims], *[1] * dims).unbind()
    return y, (pivot + shift).to(dtype), scale.to(dtype, copy=True)


@serves("native_layer_norm_backward")
def layer_norm_backward(
    grad: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, rstd: Tensor,
    weight: Tensor | None, bias: Tensor | None, wanted: Sequence[bool],
) -> Results:  # fmt: skip
    dtype, dims = _parameters_dtype(x, shape, weight, bias), len(shape)
    require_floats(x, grad)
    require_valid(dims and x.shape[-dims:] == tuple(shape) and grad.shape == x.shape)
    require_valid((weight is not None or not wanted[1]) and (bias is not None or not wanted[2]))
    statistics = _statistics(x, mean, rstd, [x.shape[:-dims].numel()], 0)
    dtypes = (dtype if each else None for each in wanted[1:])
    dx, *affine = row_norm_backward(grad, None, x, weight, statistics, dims, *dtypes)
    return dx if wanted[0] else None, *affine


def _check_groups(x: Tensor, samples: int, channels: int, pixels: int, groups: int) -> None:
    require_valid(x.shape[:2] == (samples, channels) and x.shape[2:].numel() == pixels and is_dense(x))
    require_valid(groups > 0 and channels % groups == 0)


@serves("native_group_norm")
def group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None,
    samples: int, channels: int, pixels: int, groups: int, eps: float,
) -> Results:  # fmt: skip
    dtype = _parameters_dtype(x, [channels], weight, bias)
    _check_groups(x, samples, channels, pixels, groups)
    y, statistics = group_norm_forward(x, weight, bias, groups, eps, prefers_channels_last(x), x.dtype)
    scale, pivot, shift = statistics.unbind(1)
    return y, (pivot + shift).to(dtype), scale.to(dtype, copy=True)


@serves("native_group_norm_backward")
def group_norm_gradients(
    grad: Tensor, x: Tensor, mean: Tensor, rstd: Tensor, weight: Tensor | None,
    samples: int, channels: int, pixels: int, groups: int, wanted: Sequence[bool],
) -> Results:  # fmt: skip
    dtype = _parameters_dtype(x, [channels], weight)
    require_floats(x, grad)
    _check_groups(x, samples, channels, pixels, groups)
    require_valid(grad.shape == x.shape and (weight is not None or not any(wanted[1:])))
    statistics, dtypes = _statistics(x, mean, rstd, [samples, groups], 1), [dtype if on else None for on in wanted[1:]]
    dx, *affine = group_norm_backward(grad, x, weight, statistics, prefers_channels_last(x), *dtypes)
    return dx if wanted[0] else None, *affine


def _check_batch(x: Tensor, training: bool, mean: Tensor | None, variance: Tensor | None) -> None:
    require_valid(x.dim() > 1 and (mean is None) == (variance is None) and (training or mean is not None))
    require(x.numel() > x.shape[1], "one value in each channel")


@serves("native_batch_norm")
def batch_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    training: bool, momentum: float, eps: float,
) -> Results:  # fmt: skip
    dtype = _parameters_dtype(x, x.shape[1:2], weight, bias, running_mean, running_var)
    _check_batch(x, training, running_mean, running_var)
    require(eps > 0, "an eps of 0")
    if not training:
        y = batch.evaluate(x, weight, bias, running_mean, running_var, eps, None)
        return y, x.new_empty(0, dtype=dtype), x.new_empty(0, dtype=dtype)
    y, mean, variance = batch.train(x, weight, bias, eps, None, batch.Running(running_mean, running_var), momentum)
    return y, mean.to(dtype), variance.add_(eps).rsqrt_().to(dtype)


@serves("native_batch_norm_backward")
def batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, running_mean: Tensor | None, running_var: Tensor | None,
    mean: Tensor | None, rstd: Tensor | None, training: bool, eps: float, wanted: Sequence[bool],
) -> Results:  # fmt: skip
    saved = (mean, rstd) if training else ()
    dtype = _parameters_dtype(x, x.shape[1:2], weight, running_mean, running_var, *saved)
    _check_batch(x, training, running_mean, running_var)
    require_floats(x, grad)
    require_valid(grad.shape == x.shape and all(each is not None for each in saved))
    require(eps > 0, "an eps of 0")
    if training and rstd is not None:
        terms = mean, rstd.to(accumulator_dtype(x.dtype)).pow(-2), 0.0
    else:
        terms = running_mean, running_var, eps  # type: ignore[assignment]
    dx, *affine = batch.backward(grad, x, training, wanted[0], wanted[1] or wanted[2], weight, None, *terms, None)
    dweight, dbias = (each.to(dtype) if on else None for each, on in zip(affine, wanted[1:], strict=True))
    return dx if wanted[0] else None, dweight, dbias
