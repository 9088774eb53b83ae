"""Instance norm: group norm with a group for each channel, or batch norm where it has running statistics."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.batch_norm import batch_norm, checked_terms
from tilewright.ops.checks import as_float, check_floats
from tilewright.ops.elementwise import sum_to_shape
from tilewright.ops.group_norm import normalize_groups


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Like `torch.nn.functional.instance_norm`."""
    check_floats("instance_norm", input=input)
    if not use_input_stats:
        if running_mean is None or running_var is None:
            raise RuntimeError("instance_norm: running_mean and running_var must be defined if not use_input_stats")
        return batch_norm(input.contiguous(), running_mean, running_var, weight, bias, False, momentum, eps)
    if input.shape[2:].numel() == 1:
        raise ValueError(f"Expected more than 1 spatial element when training, got input size {input.shape}")
    eps = as_float("instance_norm", "eps", eps)
    # Unlike batch norm, it trains with an `eps` of 0.
    terms = checked_terms(input, running_mean, running_var, weight, bias, True, momentum, eps or 1.0, None)
    mean, variance, weight, bias = terms
    if mean is None or variance is None or not input.numel():
        return normalize_groups(input, weight, bias, input.shape[1], eps, False, input.dtype)[0]
    return _tracked(input, mean, variance, weight, bias, momentum, eps)


def _tracked(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, momentum: float, eps: float
) -> Tensor:
    """Each instance moves a copy of the running statistics, which then become the copies' mean."""
    (samples, channels), wide = x.shape[:2], accumulator_dtype(x.dtype)
    means, variances = mean.to(wide).repeat(samples), variance.to(wide).repeat(samples)
    weight, bias = (None if each is None else each.to(wide).repeat(samples) for each in (weight, bias))
    eps = eps or torch.finfo(wide).tiny
    y = batch_norm(x.contiguous().view(1, samples * channels, -1), means, variances, weight, bias, True, momentum, eps)
    for running, copies in ((mean, means), (variance, variances)):
        running.copy_(sum_to_shape(copies.view(samples, channels), (channels,)) / samples)
    return y.view(x.shape)
