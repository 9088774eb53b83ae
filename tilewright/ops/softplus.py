"""Softplus with a `beta` or a `threshold` of the user's. The other activations have at most one parameter."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tilewright.kernels.dense import elementwise
from tilewright.kernels.shared.activations import GENERAL_SOFTPLUS
from tilewright.ops.broadcasting import empty_result
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

_FORMULAS = elementwise.activated, elementwise.activated_backward, elementwise.activated_double_backward


@planned
def _plan(plan: Plan, x: Spec, grad: Spec | None, outer: Spec | None, beta: float, threshold: float) -> Iterator[Spec]:
    grads = [each for each in (grad, outer) if each is not None]
    yield (out := empty_result(plan, [x, *grads]))
    elementwise.map_into(plan, (out,), _FORMULAS[len(grads)], (*grads, x), GENERAL_SOFTPLUS, beta, threshold)


def _save(ctx: Any, output: Tensor, *args: Any) -> None:
    ctx.save_for_backward(*args[:3])
    ctx.options = args[3:]


def _backward(ctx: Any, incoming: Tensor) -> Any:
    x, grad, outer = ctx.saved_tensors
    if outer is not None:
        raise NotImplementedError("tilewright.general_softplus has no third derivative")
    if grad is None:
        return general_softplus(x, incoming, None, *ctx.options)
    return general_softplus(x, grad, incoming, *ctx.options), general_softplus(x, incoming, None, *ctx.options)


# With `grad`, that times the first derivative. With `outer` too, both times the second.
general_softplus: Any = define(
    "general_softplus(Tensor x, Tensor? grad, Tensor? outer, float beta, float threshold) -> Tensor",
    run=_plan,
    save=_save,
    backward=_backward,
)
