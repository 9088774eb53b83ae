"""Batch normalisation by the statistics of all ranks' inputs together."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.kernels.dense.batch_norm import launcher
from tilewright.kernels.dense.batch_norm.launcher import RunningUpdate
from tilewright.kernels.shared.layout import packs_channels_last
from tilewright.kernels.unplanned import in_format
from tilewright.ops.batch_norm import checked_terms, transform_of
from tilewright.ops.library import between_graphs
from tilewright.runtime.torch_private import foreach_copy_


@between_graphs
def sync_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: float | Tensor,
    eps: float,
    activation: str | None,
    group: Any,
) -> Tensor:
    """`batch_norm` in training, which every rank of `group` calls and differentiates. None is this process alone.

    A rank may have any number of values. The running mean moves if there is one in all, and the variance if there are
    two. The gradients of `weight` and `bias` are this rank's share, for `DistributedDataParallel` to combine.
    """
    mean, variance, weight, bias = checked_terms(
        input, running_mean, running_var, weight, bias, True, momentum, eps, activation
    )
    update = None
    if mean is not None and variance is not None:
        moved = mean.new_empty(mean.shape), variance.new_empty(variance.shape)
        update = RunningUpdate(mean.contiguous(), variance.contiguous(), *moved, momentum)
    return _SyncBatchNorm.apply(input, weight, bias, mean, variance, update, eps, activation, group)


def _of_all_ranks(part: Tensor, group: Any) -> Tensor:
    """Every rank merges these in one order, and so gets the same bits. An all-reduce does not promise that."""
    if group is None:
        return part
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, part, group=group)
    return torch.cat(parts)


class _SyncBatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor,
        running_var: Tensor,
        update: RunningUpdate | None,
        eps: float,
        activation: str | None,
        group: Any,
    ) -> Tensor:
        packed = in_format(x, packs_channels_last(x))
        moments = _of_all_ranks(launcher.combine_moments(launcher.partial_moments(packed)), group)
        mean, variance = launcher.merge_moments(moments, x.dtype, update)
        if update is not None:
            foreach_copy_([running_mean, running_var], [update.new_mean, update.new_variance])
        y = torch.empty_like(packed)
        launcher.normalize(packed, transform_of(weight, bias, mean, variance, eps, activation), y)
        ctx.save_for_backward(x, moments[:, 0].sum(0).clamp(min=1), weight, bias, mean, variance)
        ctx.options, ctx.group = (eps, activation), group
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("SyncBatchNorm has no second derivative, so create_graph=True cannot pass it")
        x, count, *terms = ctx.saved_tensors
        channels_last, transform = packs_channels_last(x), transform_of(*terms, *ctx.options)
        grad, x = in_format(grad, channels_last), in_format(x, channels_last)
        own = launcher.merge_gradient_sums(launcher.partial_gradient_sums(grad, x, transform), torch.float64)
        # Also where this rank's input needs no gradient, since another's may.
        sums = _of_all_ranks(torch.stack(own)[None], ctx.group)
        dx = None
        if ctx.needs_input_grad[0]:
            dx = torch.empty_like(x)
            # Dividing here leaves the count on its device.
            launcher.input_gradient(grad, x, transform, launcher.merge_gradient_sums(sums / count, x.dtype), 1, dx)
        affine = (each if wanted else None for each, wanted in zip(own, ctx.needs_input_grad[1:3], strict=True))
        return dx, *affine, *(None,) * 6
