"""Rotary position embedding."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from tilewright.kernels.dense import rotary
from tilewright.ops.broadcasting import broadcasts_to
from tilewright.ops.checks import check_beside, check_floats
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    """Turn each pair `(a, b)` of features into `(a * cos - b * sin, b * cos + a * sin)`. The result has x's dtype.

    Pair `i` of `n` is the features `i` and `i + n`, or with `interleaved` `2 * i` and `2 * i + 1`. `cos` and `sin`
    broadcast to `x` in all but the last axis. There they have a value for each feature, or else one for each pair.
    Features beyond the last pair stay as they are.
    """
    check_floats("rotary_embedding", x=x)
    check_beside("rotary_embedding", "cos", cos, "x", x)
    check_beside("rotary_embedding", "sin", sin, "x", x)
    if not isinstance(interleaved, bool):
        raise TypeError(f"rotary_embedding: interleaved must be a bool, not {type(interleaved).__name__}")
    return _rotary(x, cos, sin, interleaved, False)


def _check_shapes(x: Spec, cos: Spec, sin: Spec) -> None:
    if not (x.ndim and cos.ndim and cos.shape == sin.shape and broadcasts_to(cos.shape[:-1], x.shape[:-1])):
        problem = "cos and sin must have one shape, which broadcasts to x's in all but the last axis"
    elif 2 * cos.shape[-1] > x.shape[-1] and (cos.shape[-1] != x.shape[-1] or x.shape[-1] % 2):
        problem = "the last axis of cos and sin must be at most half as long as x's, or as long as x's and even"
    else:
        return
    shapes = ", ".join(str(list(each.shape)) for each in (x, cos, sin))
    raise RuntimeError(f"rotary_embedding: {problem}, but x, cos and sin are {shapes}")


@planned
def _plan(plan: Plan, x: Spec, cos: Spec, sin: Spec, interleaved: bool, transposed: bool) -> Iterator[Spec]:
    _check_shapes(x, cos, sin)
    yield (out := plan.empty_like(x))
    rotary.rotate(plan, out, x, cos, sin, interleaved, transposed)


@planned
def _plan_tables(plan: Plan, grad: Spec, x: Spec, cos: Spec, sin: Spec, interleaved: bool) -> Iterator[Any]:
    yield (grads := (plan.empty(cos.shape, cos.dtype), plan.empty(sin.shape, sin.dtype)))
    rotary.table_gradients(plan, *grads, grad.expand(x.shape), x, interleaved)


def _save(ctx: Any, out: Tensor, x: Tensor, cos: Tensor, sin: Tensor, *options: bool) -> None:
    ctx.save_for_backward(x if any(ctx.needs_input_grad[1:3]) else None, cos, sin)
    ctx.interleaved, ctx.transposed = options


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, cos, sin = ctx.saved_tensors
    dx = _rotary(grad, cos, sin, ctx.interleaved, not ctx.transposed) if ctx.needs_input_grad[0] else None
    if x is None:
        return (dx,)
    return dx, *_table_gradients(*((x, grad) if ctx.transposed else (grad, x)), cos, sin, ctx.interleaved)


def _save_tables(ctx: Any, grads: Any, grad: Tensor, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> None:
    ctx.save_for_backward(grad, x)
    ctx.interleaved = interleaved


def _differentiate_tables(ctx: Any, cos: Any, sin: Any) -> tuple[Tensor, Tensor]:
    grad, x = ctx.saved_tensors
    cos, sin = sin.new_zeros(sin.shape) if cos is None else cos, cos.new_zeros(cos.shape) if sin is None else sin
    found = _rotary(x, cos, sin, ctx.interleaved, False), _rotary(grad, cos, sin, ctx.interleaved, True)
    # Features that are not turned have no part in the tables' gradients.
    for each in found:
        each[..., 2 * cos.shape[-1] :] = 0
    return found


_rotary: Any = define(
    "rotary_embedding(Tensor x, Tensor cos, Tensor sin, bool interleaved, bool transposed) -> Tensor",
    run=_plan,
    save=_save,
    backward=_backward,
)
_table_gradients = define(
    "rotary_table_gradients(Tensor grad, Tensor x, Tensor cos, Tensor sin, bool interleaved) -> (Tensor, Tensor)",
    run=_plan_tables,
    save=_save_tables,
    backward=_differentiate_tables,
)
