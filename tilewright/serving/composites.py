"""Operators that PyTorch builds from others, above autograd. One kernel of ours replaces the lot, and their graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.kernels.dense.elementwise import activated, map_into
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops import norm
from tilewright.ops.cross_entropy import checked_target, cross_entropy_gradients, cross_entropy_operator
from tilewright.ops.dropout import new_seed, seeded_dropout
from tilewright.runtime import torch_private
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.serving import replays
from tilewright.serving.registry import HandBack, require, require_floats, require_size, require_valid, serves

_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_PLAIN_KEYS = _CPU.raw_repr(), _CPU.add(torch.DispatchKey.AutogradCPU).raw_repr()
_REDUCTIONS = ("none", "mean", "sum")


def require_plain_eager(keys: Any) -> None:
    """A traced graph must be the same on either side of the switch."""
    if keys.raw_repr() not in _PLAIN_KEYS:
        raise HandBack("under a compiler, a mode or a subclass" if keys.has(torch.DispatchKey.CPU) else "not on a CPU")
    if torch_private.are_functorch_transforms_active() or torch_private.forward_ad_level() >= 0:
        raise HandBack("under torch.func or forward-mode differentiation")
    if replays.must_be_pytorchs():
        replays.take_along(partial(replays.settled, False))
        raise HandBack("in a backward pass that must repeat PyTorch's forward pass")


def needs_torchs_graph(grad: Tensor) -> bool:
    """PyTorch's composites have derivatives of any order, and take a batch of gradients."""
    return torch.is_grad_enabled() or not torch_private.has_storage(grad)


def gradients_by_torch(ctx: Any, function: Callable[..., Tensor], inputs: Sequence[Any], grad: Tensor) -> Any:
    """Computes PyTorch's composite after all. `inputs` are the leading arguments of the autograd function."""
    wanted, create_graph = ctx.needs_input_grad, torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False), replays.settled(False):
        # One tensor may be several of the inputs, and each place needs its own gradient.
        inputs = [x.view_as(x) if on else x for x, on in zip(inputs, wanted, strict=False)]
        chosen = [x for x, on in zip(inputs, wanted, strict=False) if on]
        found = iter(torch.autograd.grad(function(*inputs), chosen, grad, create_graph=create_graph))
    return tuple(next(found) if on else None for on in wanted)


@serves("dropout", composite=True)
def dropout(x: Tensor, p: float, train: bool) -> Tensor:
    if not (train and 0 < p < 1):
        raise HandBack(None)
    require_size("dropout", x.numel())
    require_floats(x)
    return _Dropout.apply(x, new_seed(x), p)


@serves("dropout_", composite=True)
def dropout_(x: Tensor, p: float, train: bool) -> Tensor:
    return x.copy_(dropout(x, p, train))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, seed: Tensor, p: float) -> Tensor:
        out = seeded_dropout(x, seed, p, None)
        ctx.settings = seed, p, out.stride()
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if needs_torchs_graph(grad):
            ones = torch.ones(grad.shape, dtype=grad.dtype, device="cpu")
            return grad * seeded_dropout(ones, *ctx.settings), None, None
        return seeded_dropout(grad, *ctx.settings), None, None


@serves("rms_norm", composite=True)
def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    require_size("rms norm", x.numel())
    require_floats(x)
    require_valid(shape and x.shape[-len(shape) :] == tuple(shape) and (weight is None or weight.shape == tuple(shape)))
    require(weight is None or weight.dtype in (x.dtype, accumulator_dtype(x.dtype)), "mixed dtypes")
    require(x.is_contiguous(), "not contiguous")
    return _RMSNorm.apply(x, weight, shape, torch.finfo(accumulator_dtype(x.dtype)).eps if eps is None else eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, shape: Sequence[int], eps: float) -> Tensor:
        y, _, statistics = norm.row_norm(x, None, weight, None, len(shape), eps, False, x.dtype)
        ctx.save_for_backward(x, weight, statistics)
        ctx.shape, ctx.eps = shape, eps
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight, statistics = ctx.saved_tensors
        if needs_torchs_graph(grad):
            return gradients_by_torch(
                ctx, lambda x, weight: F.rms_norm(x, ctx.shape, weight, ctx.eps), (x, weight), grad
            )
        dtype = weight.dtype if ctx.needs_input_grad[1] else None
        return *norm.row_norm_gradients(grad, None, x, weight, statistics, len(ctx.shape), dtype, None), None


@serves("cross_entropy_loss", composite=True)
def cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None,
    reduction: int = 1, ignore_index: int = -100, smoothing: float = 0.0,
) -> Tensor:  # fmt: skip
    require_size("loss", x.numel())
    require_floats(x, weight)
    require(target.dtype == torch.int64, "targets that are not int64 classes")
    require_valid(x.dim() > 1 and 0 <= reduction < 3 and 0 <= smoothing <= 1)
    checked_target(x, target, weight, ignore_index)
    # PyTorch keeps a tensor of its own for backward, so its users may overwrite the logits.
    x = _Copy.apply(x) if x.requires_grad and torch.is_grad_enabled() else x
    return _CrossEntropy.apply(x, target, weight, _REDUCTIONS[reduction], ignore_index, smoothing)


@planned
def _copy(plan: Plan, x: Spec) -> Spec:
    """Into huge pages, which `clone` does not ask for."""
    map_into(plan, (out := plan.empty(x.shape, x.dtype),), activated, (x,))
    return out


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return _copy(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Tensor:
        loss, statistics = cross_entropy_operator(x, target, weight, *options, x.dtype)
        ctx.save_for_backward(x, target, weight, statistics)
        ctx.options = options
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        saved = ctx.saved_tensors
        if needs_torchs_graph(grad):
            options = dict(zip(("reduction", "ignore_index", "label_smoothing"), ctx.options, strict=True))
            return gradients_by_torch(ctx, lambda *inputs: F.cross_entropy(*inputs, **options), saved[:3], grad)
        return *cross_entropy_gradients(grad, *saved, *ctx.options, [True, False, False]), None, None, None
