"""Batch normalisation by the statistics of all ranks' inputs together."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright.kernels.dense.norm import batch
from tilewright.kernels.shared.layout import memory_format, packs_channels_last
from tilewright.ops.batch_norm import checked_terms
from tilewright.ops.library import between_graphs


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
    running = batch.Running(mean, variance, momentum if isinstance(momentum, Tensor) else None)
    rate = 0.0 if isinstance(momentum, Tensor) else float(momentum)
    return _SyncBatchNorm.apply(input, weight, bias, running, rate, float(eps), activation, group)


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
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None,
        running: batch.Running, momentum: float, eps: float, activation: str | None, group: Any,
    ) -> Tensor:  # fmt: skip
        ctx.layout = memory_format(packs_channels_last(x), x.dim())
        packed = x.contiguous(memory_format=ctx.layout)
        moments = _of_all_ranks(batch.own_moments(packed), group)
        y, mean, variance = batch.train(packed, weight, bias, eps, activation, running, momentum, moments)
        if running.mean is not None:
            torch.autograd.graph.increment_version((running.mean, running.variance))
        ctx.save_for_backward(x, moments[:, 0].sum(0).clamp(min=1), weight, bias, mean, variance)
        ctx.options, ctx.group = (eps, activation), group
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("SyncBatchNorm has no second derivative, so create_graph=True cannot pass it")
        x, count, *terms = ctx.saved_tensors
        grad, x = grad.contiguous(memory_format=ctx.layout), x.contiguous(memory_format=ctx.layout)
        for_input, for_weight, for_bias, *others = ctx.needs_input_grad
        dweight, dbias = batch.own_gradient_sums(grad, x, *terms, *ctx.options)
        # Also where this rank's input needs no gradient, since another's may.
        sums = _of_all_ranks(torch.stack((dweight, dbias))[None], ctx.group)
        # Dividing here leaves the count on its device.
        shares = sums.transpose(0, 1) / count
        dx = batch.shared_input_gradient(grad, x, shares, *terms, *ctx.options) if for_input else None
        return dx, dweight if for_weight else None, dbias if for_bias else None, *(None for _ in others)
