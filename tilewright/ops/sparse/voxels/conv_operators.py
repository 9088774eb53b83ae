"""The operators under sparse convolutions, whose derivatives are each other. A weight is [Cout, taps, Cin]."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.kernels.sparse.voxels import conv
from tilewright.kernels.sparse.voxels.neighbours import Pairs, Table
from tilewright.ops.elementwise import sum_to_shape
from tilewright.ops.epilogue import saved_for_activation, through_activation
from tilewright.ops.library import define
from tilewright.ops.sparse.voxels.links import Wiring
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

_WIRING = "Tensor[] table, Tensor[] reverse, Tensor[] pairs"


@planned
def _plan_forward(
    plan: Plan, x: Spec, weight: Spec, bias: Spec | None, copy: Spec | None,
    table: list[Spec], reverse: list[Spec], pairs: list[Spec], activation: str | None, keep: bool,
) -> Iterator[tuple[Spec, Spec]]:  # fmt: skip
    size = (Table(*table).order.shape[0], weight.shape[0])
    out, pre = plan.empty(size, x.dtype), plan.empty(size if keep else (0,), x.dtype)
    yield out, pre
    epilogue = Epilogue(out, pre if keep else None, bias, activation)
    conv.convolve(plan, x, weight if copy is None else copy, Table(*table), epilogue)


@planned
def _plan_weight_grad(
    plan: Plan, grad: Spec, x: Spec, table: list[Spec], reverse: list[Spec], pairs: list[Spec], dtype: torch.dtype
) -> Iterator[Spec]:
    yield (out := plan.empty((grad.shape[1], Table(*table).taps.shape[1], x.shape[1]), dtype))
    conv.weight_grad(plan, grad, x, Pairs(*pairs), out)


def _save_forward(ctx: Any, output: tuple[Tensor, Tensor], *args: Any) -> None:
    x, weight, bias, copy, table, reverse, pairs, ctx.activation, keep = args
    saved = saved_for_activation(ctx.activation, keep, *output)
    bias = bias if ctx.activation and saved is None else None
    ctx.save_for_backward(x, weight, bias, copy, saved, *table, *reverse, *pairs)


def _regroup(tensors: list[Tensor]) -> Wiring:
    each = len(Table._fields)
    return Wiring(tensors[:each], tensors[each : 2 * each], tensors[2 * each :])


def _differentiate_forward(ctx: Any, grad_out: Tensor | None, grad_pre: Tensor | None) -> tuple[Tensor | None, ...]:
    x, weight, bias, copy, saved, *rest = ctx.saved_tensors
    (needs_x, needs_weight, needs_bias), wiring = ctx.needs_input_grad[:3], _regroup(rest)
    grad = through_activation(ctx.activation, grad_out, grad_pre, saved, lambda: _plain(x, weight, bias, copy, wiring))
    grad = grad.contiguous()
    return (
        _grad_of_input(grad, weight, copy, wiring) if needs_x else None,
        _weight_grad(grad, x, *wiring, weight.dtype) if needs_weight else None,
        sum_to_shape(grad, (weight.shape[0],)) if needs_bias else None,
    )


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, copy: Tensor | None, wiring: Wiring) -> Tensor:
    return convolve(x, weight, bias, copy, *wiring, None, False)[0]


def _grad_of_input(grad: Tensor, weight: Tensor, copy: Tensor | None, wiring: Wiring) -> Tensor:
    copy = None if copy is None else copy.transpose(0, 2)
    return _plain(grad, weight.transpose(0, 2), None, copy, wiring.reversed())


def _save_weight_grad(ctx: Any, output: Tensor, *args: Any) -> None:
    grad, x, table, reverse, pairs, _ = args
    ctx.save_for_backward(grad, x, *table, *reverse, *pairs)


def _differentiate_weight_grad(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
    grad, x, *rest = ctx.saved_tensors
    weight, wiring = weight.to(x.dtype), _regroup(rest)
    return (
        _plain(x, weight, None, None, wiring) if ctx.needs_input_grad[0] else None,
        _grad_of_input(grad, weight, None, wiring) if ctx.needs_input_grad[1] else None,
    )


# With `keep`, the second result is the activation's input. `copy` is read in place of the weight.
convolve = define(
    f"sparse_conv(Tensor x, Tensor weight, Tensor? bias, Tensor? copy, {_WIRING}, str? activation, bool keep) "
    "-> (Tensor, Tensor)",
    run=_plan_forward,
    save=_save_forward,
    backward=_differentiate_forward,
)
_weight_grad = define(
    f"sparse_conv_weight_grad(Tensor grad, Tensor x, {_WIRING}, ScalarType dtype) -> Tensor",
    run=_plan_weight_grad,
    save=_save_weight_grad,
    backward=_differentiate_weight_grad,
)
