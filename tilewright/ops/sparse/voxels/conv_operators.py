"""The operators under sparse convolutions, whose derivatives are each other. A weight is [Cout, taps, Cin]."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.kernels.sparse.conv import launcher
from tilewright.kernels.sparse.neighbours.launcher import Pairs, Table
from tilewright.ops.elementwise import sum_to_shape
from tilewright.ops.epilogue import saved_for_activation, through_activation
from tilewright.ops.library import define
from tilewright.ops.sparse.voxels.links import Wiring
from tilewright.runtime.pages import in_huge_pages

_WIRING = "Tensor[] table, Tensor[] reverse, Tensor[] pairs"


def _allocate_outputs(x: Tensor, weight: Tensor, bias: Any, copy: Any, table: list[Tensor], *rest: Any) -> Any:
    size, keep = (Table(*table).order.shape[0], weight.shape[0]), rest[-1]
    return in_huge_pages(x.new_empty(size)), in_huge_pages(x.new_empty(size if keep else (0,)))


def _run_forward(x: Tensor, weight: Tensor, bias: Any, copy: Any, table: list[Tensor], *rest: Any) -> Any:
    activation, keep = rest[-2:]
    out, pre = _allocate_outputs(x, weight, bias, copy, table, keep)
    epilogue = Epilogue(out, pre if keep else None, bias, activation)
    launcher.convolve(x, weight if copy is None else copy, Table(*table), epilogue)
    return out, pre


def _save_forward(ctx: Any, output: tuple[Tensor, Tensor], *args: Any) -> None:
    x, weight, bias, copy, table, reverse, pairs, ctx.activation, keep = args
    saved = saved_for_activation(ctx.activation, keep, *output)
    bias = bias if ctx.activation and saved is None else None
    ctx.save_for_backward(x, weight, bias, copy, saved, *table, *reverse, *pairs)


def _regroup(tensors: list[Tensor]) -> Wiring:
    each = len(Table._fields)
    return tensors[:each], tensors[each : 2 * each], tensors[2 * each :]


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
    table, reverse, pairs = wiring
    copy = None if copy is None else copy.transpose(0, 2)
    return _plain(grad, weight.transpose(0, 2), None, copy, (reverse, table, list(Pairs(*pairs).reversed())))


def _allocate_weight_grad(grad: Tensor, x: Tensor, table: list[Tensor], *rest: Any) -> Tensor:
    return x.new_empty((grad.shape[1], Table(*table).taps.shape[1], x.shape[1]), dtype=rest[-1])


def _run_weight_grad(grad: Tensor, x: Tensor, table: Any, reverse: Any, pairs: Any, dtype: torch.dtype) -> Tensor:
    launcher.weight_grad(grad, x, Pairs(*pairs), out := _allocate_weight_grad(grad, x, table, dtype))
    return out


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
    run=_run_forward,
    fake=_allocate_outputs,
    save=_save_forward,
    backward=_differentiate_forward,
)
_weight_grad = define(
    f"sparse_conv_weight_grad(Tensor grad, Tensor x, {_WIRING}, ScalarType dtype) -> Tensor",
    run=_run_weight_grad,
    fake=_allocate_weight_grad,
    save=_save_weight_grad,
    backward=_differentiate_weight_grad,
)
