"""The elementwise operators and their derivatives. The public functions over them are in activations.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.compiler.frontend import Kernel
from tilewright.kernels.dense import elementwise
from tilewright.kernels.shared.activations import ACTIVATIONS, NO_ACTIVATION
from tilewright.kernels.shared.sums import sum_into
from tilewright.ops.broadcasting import broadcasts_to, empty_result
from tilewright.ops.checks import FLOAT_DTYPES
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

Gradients = tuple[Tensor | None, ...]


def activation_backward(grad: Tensor, saved: Tensor, activation: str, parameter: float | None = None) -> Tensor:
    """The gradient of an activation's input, laid out like `saved`: its result if `saves_result`, else its input."""
    if parameter is None and not torch.is_grad_enabled():
        return _PLAIN_BACKWARD[activation](grad, saved)
    parameter = ACTIVATIONS[activation].parameter if parameter is None else parameter
    return _activation_backward(grad, saved, None, None, activation, parameter)


def sum_to_shape(x: Tensor, shape: Sequence[int], *, dtype: torch.dtype | None = None) -> Tensor:
    """Like `x.sum_to_size(shape)`. The sum is kept in at least float32, and rounded once, to `dtype` or to x's."""
    if x.shape == tuple(shape):
        return x if dtype is None else x.to(dtype)
    return _sum_to_shape(x, shape, dtype)


@planned
def _plan_sum(plan: Plan, x: Spec, shape: Sequence[int], dtype: torch.dtype | None) -> Iterator[Spec]:
    if not broadcasts_to(shape, x.shape):
        raise RuntimeError(f"sum_to_shape: size {list(shape)} is not expandable to size {list(x.shape)}")
    yield (out := plan.empty(shape, dtype or x.dtype))
    sum_into(plan, out, x)


def _save_shape(ctx: Any, output: Tensor, x: Tensor, *_: Any) -> None:
    ctx.shape = x.shape


_sum_to_shape = define(
    "sum_to_shape(Tensor x, SymInt[] shape, ScalarType? dtype) -> Tensor",
    run=_plan_sum,
    save=_save_shape,
    backward=lambda ctx, grad: grad.expand(ctx.shape),
)


def _save_inputs(ctx: Any, output: Any, *args: Any) -> None:
    ctx.save_for_backward(*args[:-2])
    ctx.activation, ctx.parameter = args[-2:]
    ctx.shapes = [None if tensor is None else tensor.shape for tensor in args[:-2]]


def _plan_map(
    plan: Plan, formula: Kernel, given: Sequence[Spec | None], gradients: int, outputs: int,
    activation: str | None, parameter: float,
) -> Iterator[Any]:  # fmt: skip
    """The first `gradients` tensors are gradients. They decide the result's layout only if the others leave it open."""
    inputs = tuple(tensor for tensor in given if tensor is not None)
    if any(tensor.dtype not in FLOAT_DTYPES for tensor in inputs):
        raise NotImplementedError(f"{activation} takes floats, not {', '.join(str(each.dtype) for each in inputs)}")
    first = empty_result(plan, inputs[gradients:] + inputs[:gradients])
    results = (first, *[plan.empty_like(first) for _ in range(outputs - 1)])
    yield first if outputs == 1 else results
    formulas = NO_ACTIVATION if activation is None else ACTIVATIONS[activation]
    elementwise.map_into(plan, results, formula, inputs, formulas, parameter)


def _define_map(
    name: str,
    formula: Kernel,
    tensors: str,
    *,
    gradients: int = 0,
    outputs: int = 1,
    save: Callable[..., None] = _save_inputs,
    backward: Callable[..., Gradients] | None = None,
) -> Any:
    """Define an operator that applies `formula` to those of its tensors that are given.

    `backward` returns a gradient of the broadcast shape for each tensor.
    """

    @planned
    def run(plan: Plan, *args: Any) -> Iterator[Any]:
        *given, activation, parameter = args
        return _plan_map(plan, formula, given, gradients, outputs, activation, parameter)

    def unbroadcast(ctx: Any, *grads: Tensor | None) -> Gradients:
        assert backward is not None
        found = zip(backward(ctx, *grads), ctx.shapes, ctx.needs_input_grad, strict=False)
        return tuple(
            sum_to_shape(grad, shape) if needed and grad is not None else None for grad, shape, needed in found
        )

    returns = "Tensor" if outputs == 1 else f"({', '.join(['Tensor'] * outputs)})"
    schema = f"{name}({tensors}, str? activation, float parameter) -> {returns}"
    if backward is None:
        return define(schema, run=run)
    return define(schema, run=run, save=save, backward=unbroadcast)


def _save_activation(ctx: Any, output: Tensor, *args: Any) -> None:
    *terms, ctx.activation, ctx.parameter = args
    ctx.shapes = [None if term is None else term.shape for term in terms]
    if ctx.activation is not None:
        ctx.save_for_backward(*((output, None, None) if ACTIVATIONS[ctx.activation].saves_result else terms))


def _differentiate_activation(ctx: Any, grad: Tensor) -> Gradients:
    if ctx.activation is not None:
        grad = _activation_backward(grad, *ctx.saved_tensors, ctx.activation, ctx.parameter)
    return grad, grad, grad


def _differentiate_activation_backward(ctx: Any, outer: Tensor) -> Gradients:
    grad, *terms = ctx.saved_tensors
    of_grad = of_terms = None
    if ctx.needs_input_grad[0]:
        of_grad = _activation_backward(outer, *terms, ctx.activation, ctx.parameter)
    if any(ctx.needs_input_grad[1:]):
        if ACTIVATIONS[ctx.activation].curvature is None:
            # With None, `autograd.grad` would call the input unused. PyTorch gives zeros too.
            of_terms = torch.zeros_like(outer)
        else:
            of_terms = _activation_double_backward(outer, grad, *terms, ctx.activation, ctx.parameter)
    return of_grad, of_terms, of_terms, of_terms


def _differentiate_gated(ctx: Any, grad: Tensor) -> Gradients:
    return _gated_backward(grad, *ctx.saved_tensors, ctx.activation, ctx.parameter)


def _differentiate_gated_backward(ctx: Any, *outer: Tensor | None) -> Gradients:
    grad, gate, up = ctx.saved_tensors
    given = [grad.new_zeros(()).expand_as(grad) if each is None else each for each in outer]
    return _gated_double_backward(*given, grad, gate, up, ctx.activation, ctx.parameter)


activate = _define_map(
    "activation",
    elementwise.activated,
    "Tensor x, Tensor? bias, Tensor? residual",
    save=_save_activation,
    backward=_differentiate_activation,
)
_activation_backward = _define_map(
    "activation_backward",
    elementwise.activated_backward,
    "Tensor grad, Tensor saved, Tensor? bias, Tensor? residual",
    gradients=1,
    backward=_differentiate_activation_backward,
)
_activation_double_backward = _define_map(
    "activation_double_backward",
    elementwise.activated_double_backward,
    "Tensor outer, Tensor grad, Tensor saved, Tensor? bias, Tensor? residual",
    gradients=2,
)
# These serve the activations whose backward reads the input.
gated = _define_map("gated", elementwise.gated, "Tensor gate, Tensor up", backward=_differentiate_gated)
_gated_backward = _define_map(
    "gated_backward",
    elementwise.gated_backward,
    "Tensor grad, Tensor gate, Tensor up",
    gradients=1,
    outputs=2,
    backward=_differentiate_gated_backward,
)
_gated_double_backward = _define_map(
    "gated_double_backward",
    elementwise.gated_double_backward,
    "Tensor of_gate, Tensor of_up, Tensor grad, Tensor gate, Tensor up",
    gradients=3,
    outputs=3,
)


def _define_plain(name: str) -> tuple[Any, Any]:
    """An activation alone, and its gradient. Each further argument of an operator adds a tenth to a small call."""
    activation = ACTIVATIONS[name]

    @planned
    def forward(plan: Plan, x: Spec) -> Iterator[Spec]:
        return _plan_map(plan, elementwise.activated, (x,), 0, 1, name, activation.parameter)

    @planned
    def backward(plan: Plan, grad: Spec, saved: Spec) -> Iterator[Spec]:
        return _plan_map(plan, elementwise.activated_backward, (grad, saved), 1, 1, name, activation.parameter)

    operator = define(
        f"{name}(Tensor x) -> Tensor",
        run=forward,
        save=lambda ctx, output, x: ctx.save_for_backward(output if activation.saves_result else x),
        backward=lambda ctx, grad: activation_backward(grad, ctx.saved_tensors[0], name),
    )
    return operator, define(f"{name}_backward(Tensor grad, Tensor saved) -> Tensor", run=backward)


PLAIN: dict[str, Any] = {}
_PLAIN_BACKWARD: dict[str, Any] = {}
for _name in ACTIVATIONS:
    PLAIN[_name], _PLAIN_BACKWARD[_name] = _define_plain(_name)
