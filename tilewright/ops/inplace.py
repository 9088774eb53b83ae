"""Activations that overwrite their input, for eager calls with `inplace=True`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.dense.elementwise import activated, map_into
from tilewright.kernels.shared.activations import ACTIVATIONS
from tilewright.ops.elementwise import activation_backward
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.torch_private import are_functorch_transforms_active, forward_ad_level, view_base


def can_overwrite(x: Tensor) -> bool:
    """If not, the caller computes a result and copies it in, which leaves views, transforms and errors to torch."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or view_base(x) is not None or x.is_neg():
        return False
    if forward_ad_level() >= 0 or are_functorch_transforms_active():
        return False
    if (x.requires_grad and x.is_leaf) or (x.is_inference() and not torch.is_inference_mode_enabled()):
        return False
    return x.is_contiguous() or x.is_contiguous(memory_format=torch.channels_last)


def overwrite(x: Tensor, activation: str, parameter: float | None) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return _Overwrite.apply(x, None if ACTIVATIONS[activation].saves_result else x.clone(), activation, parameter)
    _activation_(x, activation, parameter)
    torch.autograd.graph.increment_version(x)
    return x


class _Overwrite(torch.autograd.Function):
    """`before` is a copy of the input, if backward reads that. It is made outside, so double backward reaches it."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, before: Tensor | None, activation: str, parameter: float | None) -> Tensor:
        _activation_(x, activation, parameter)
        ctx.mark_dirty(x)
        ctx.save_for_backward(x if before is None else before)
        ctx.settings = activation, parameter
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return activation_backward(grad, *ctx.saved_tensors, *ctx.settings), None, None, None


@planned
def _plan(plan: Plan, x: Spec, activation: str, parameter: float | None) -> Iterator[None]:
    yield None
    formulas = ACTIVATIONS[activation]
    map_into(plan, (x,), activated, (x,), formulas, formulas.parameter if parameter is None else parameter)


_activation_ = define("activation_(Tensor(a!) x, str activation, float? parameter) -> ()", run=_plan)
