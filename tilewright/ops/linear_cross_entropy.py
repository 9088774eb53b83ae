"""A linear layer and its cross entropy, without ever holding all the logits."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.dense.cross_entropy import Loss
from tilewright.kernels.dense.linear_cross_entropy import Layer, chunk_rows, empty_results, finish_gradients, sweep
from tilewright.ops.checks import autocast, autocast_dtype, check_floats, is_integer
from tilewright.ops.cross_entropy import checked_reduction, checked_smoothing, checked_target, label_error
from tilewright.ops.epilogue import compute_copy
from tilewright.ops.library import define
from tilewright.ops.linear_cross_entropy_options import Options, chunk_request, requested_rows
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

_NAME = "linear_cross_entropy"
_USUAL_IGNORE_INDEX = -100


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Options | None = None,
) -> Tensor:
    """As `torch.nn.functional.linear_cross_entropy`, but in chunks of rows whatever the arguments."""
    reduction = checked_reduction(reduction)
    if ignore_index is not None and not is_integer(ignore_index):
        raise TypeError(f"{_NAME}: ignore_index must be an int or None, not {type(ignore_index).__name__}")
    smoothing = checked_smoothing(_NAME, label_smoothing)
    region = autocast_dtype(input)
    x, copy = autocast(input, region), compute_copy(linear_weight, region)
    # The bias is added in float32, so it is cast only to be checked.
    check_floats(_NAME, input=x, linear_weight=linear_weight if copy is None else copy)
    check_floats(_NAME, input=x, bias=autocast(linear_bias, region))
    _check_layer(x, linear_weight, linear_bias)
    ignored = _USUAL_IGNORE_INDEX if ignore_index is None else ignore_index
    logits = x.new_empty(()).expand(*x.shape[:-1], *linear_weight.shape[:-1])
    target, dtype = checked_target(logits, target, weight, _USUAL_IGNORE_INDEX)
    if ignore_index is not None and target.is_floating_point():
        raise RuntimeError(f"{_NAME}: ignore_index cannot be given with a target that holds probabilities")

    tensors = x if input.dim() == 2 else x.unsqueeze(0), linear_weight, linear_bias, target, weight
    wanted = _summed_in_forward(reduction, *tensors)
    loss, *_ = _linear_cross_entropy(
        *tensors, copy, reduction, ignored, smoothing, dtype, *chunk_request(options), wanted
    )
    return loss.squeeze(0) if input.dim() == 1 and reduction == "none" else loss


def _check_layer(x: Tensor, matrix: Tensor, bias: Tensor | None) -> None:
    if x.dim() not in (1, 2):
        raise RuntimeError(f"{_NAME}: input must be 1D or 2D, but has shape {list(x.shape)}. Flatten its batch")
    if matrix.dim() < 2 or matrix.shape[-1] != x.shape[-1]:
        raise RuntimeError(
            f"{_NAME}: linear_weight must have shape [classes, ..., {x.shape[-1]}], but has {list(matrix.shape)}"
        )
    if bias is not None and bias.shape != matrix.shape[:-1]:
        raise RuntimeError(f"{_NAME}: linear_bias must have shape {list(matrix.shape[:-1])}, not {list(bias.shape)}")
    if matrix.dim() > 2 and x.dim() == 1:
        raise RuntimeError(f"{_NAME}: a linear_weight of shape {list(matrix.shape)} needs a batched input")


def _summed_in_forward(reduction: str, *tensors: Tensor | None) -> list[bool]:
    """Of the input, the matrix and the bias. If backward has to make the logits again, forward leaves all to it."""
    needed = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors]
    return [False] * 3 if reduction == "none" or any(needed[3:]) else needed[:3]


class _Call(NamedTuple):
    """The arguments that the forward and backward operators share. `copy` is read in place of `matrix`."""

    x: Any
    matrix: Any
    bias: Any
    target: Any
    weight: Any
    copy: Any
    reduction: str
    ignore_index: int
    smoothing: float
    dtype: torch.dtype
    chunk_size: int
    aspect_divisor: int
    # Gradients, of the leading tensors.
    wanted: Sequence[bool]


def _sweep(plan: Plan, call: _Call, *results: Any) -> None:
    (count, features), width = call.x.shape, math.prod(call.matrix.shape[:-1])
    rows = requested_rows(call.chunk_size, call.aspect_divisor, count, features, width)
    layer = Layer(call.x, call.matrix if call.copy is None else call.copy, call.bias)
    loss = Loss(call.target, call.weight, call.reduction, call.ignore_index, call.smoothing)
    sweep(plan, layer, loss, rows or chunk_rows(plan.target, count, width), *results)


@planned
def _plan_forward(plan: Plan, *args: Any) -> Iterator[tuple[Spec, ...]]:
    call = _Call(*args)
    loss, divisor, sums = empty_results(plan, call.x, call.matrix, call.reduction, call.dtype, call.wanted)
    # `torch.vmap` can loop only over an operator whose results are all tensors.
    yield loss, divisor, *(plan.empty((0,), call.x.dtype) if total is None else total for total in sums)
    _sweep(plan, call, loss, divisor, sums)


def _run(*args: Any) -> Any:
    try:
        return _plan_forward(*args)
    except KernelAssertionError:
        call = _Call(*args)
        raise label_error(call.target, len(call.matrix), call.ignore_index) from None


def _save(ctx: Any, output: tuple[Tensor, ...], *args: Any) -> None:
    call, (_, divisor, *sums) = _Call(*args), output
    ctx.mark_non_differentiable(divisor, *sums)
    ctx.has_sums = call.reduction != "none" and list(ctx.needs_input_grad[:5]) == [*call.wanted, False, False]
    if ctx.has_sums:
        kept = [total if want else None for total, want in zip(sums, call.wanted, strict=True)]
        # Backward reads no input. It takes the differentiable ones so that a second derivative raises an error.
        ctx.save_for_backward(call.x, call.matrix, call.bias, divisor, *kept)
    else:
        tensors = call.x, call.matrix, call.bias, call.target, call.weight, call.copy
        ctx.save_for_backward(*tensors)
        ctx.options = args[len(tensors) : -1]


def _backward(ctx: Any, grad: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    if ctx.has_sums:
        return _finish(grad, *ctx.saved_tensors)
    return _recompute(grad, *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[:5])


@planned
def _plan_backward(plan: Plan, grad: Spec, call: _Call) -> tuple[Spec | None, ...]:
    *of_layer, of_target, of_weight = call.wanted
    loss, divisor, sums = empty_results(plan, call.x, call.matrix, call.reduction, call.dtype, of_layer)
    dtarget = plan.empty(call.target.shape, call.target.dtype) if of_target else None
    dweight = plan.empty(call.weight.shape, divisor.dtype) if of_weight else None
    _sweep(plan, call, loss, divisor, sums, grad, dtarget, dweight)
    return divisor, *sums, dtarget, dweight


def _run_recompute(grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    """Two plans, so that the last chunk is freed before the gradients are allocated."""
    call = _Call(*args)
    divisor, *sums, dtarget, dweight = _plan_backward(grad, call)
    # Gradients of single rows are in the sums already.
    left = torch.ones_like(divisor) if call.reduction == "none" else grad
    of_layer = finish_gradients(left, call.x, call.matrix, call.bias, divisor, *sums)
    return *of_layer, dtarget, None if dweight is None else dweight.to(call.weight.dtype)


def _fake_recompute(grad: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    return tuple(x.new_empty(x.shape) if want else None for x, want in zip(args, _Call(*args).wanted, strict=False))


_ARGUMENTS = (
    "Tensor x, Tensor matrix, Tensor? bias, Tensor target, Tensor? weight, Tensor? copy, str reduction, "
    "SymInt ignore_index, float smoothing, ScalarType dtype, SymInt chunk_size, int aspect_divisor"
)
# Gives the loss, and then a divisor and the sums from which the `wanted` gradients follow by scaling.
_linear_cross_entropy = define(
    f"linear_cross_entropy({_ARGUMENTS}, bool[3] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    run=_run,
    fake=_plan_forward.fake,
    save=_save,
    backward=_backward,
)
_finish = define(
    "linear_cross_entropy_finish(Tensor grad, Tensor x, Tensor matrix, Tensor? bias, Tensor divisor, "
    "Tensor? x_sum, Tensor? matrix_sum, Tensor? bias_sum) -> (Tensor?, Tensor?, Tensor?)",
    run=finish_gradients,
)
_recompute = define(
    f"linear_cross_entropy_backward(Tensor grad, {_ARGUMENTS}, bool[] wanted) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    run=_run_recompute,
    fake=_fake_recompute,
)
