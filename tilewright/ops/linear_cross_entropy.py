"""A linear layer and its cross entropy, without ever holding all the logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.dense.cross_entropy import linear
from tilewright.kernels.dense.cross_entropy.linear import Gradients
from tilewright.kernels.dense.cross_entropy.tiles import chunk_rows
from tilewright.kernels.unplanned import target_of
from tilewright.ops.checks import autocast, autocast_dtype, check_floats, is_integer
from tilewright.ops.cross_entropy_checks import (
    check_companion,
    check_labels,
    check_probabilities,
    check_weight,
    checked_reduction,
    label_error,
    loss_dtype,
)
from tilewright.ops.epilogue import compute_copy
from tilewright.ops.library import define
from tilewright.ops.linear_cross_entropy_options import Options, chunk_request, requested_rows
from tilewright.runtime.pages import in_huge_pages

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
    if label_smoothing > 1:
        raise RuntimeError(f"{_NAME}: label_smoothing must be between 0.0 and 1.0, but got {label_smoothing}")
    region = autocast_dtype(input)
    x, copy = autocast(input, region), compute_copy(linear_weight, region)
    # The bias is added in float32, so it is cast only to be checked.
    check_floats(_NAME, input=x, linear_weight=linear_weight if copy is None else copy)
    check_floats(_NAME, input=x, bias=autocast(linear_bias, region))
    _check_layer(x, linear_weight, linear_bias)
    target, dtype = _batched_target(x, linear_weight, target, weight, ignore_index)

    loss = _linear_cross_entropy(
        x if input.dim() == 2 else x.unsqueeze(0),
        linear_weight,
        linear_bias,
        target,
        weight,
        copy,
        reduction,
        _USUAL_IGNORE_INDEX if ignore_index is None else ignore_index,
        label_smoothing if label_smoothing > 0 else 0.0,
        dtype,
        *chunk_request(options),
        _summed_in_forward(reduction, x, linear_weight, linear_bias, target, weight),
    )[0]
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


def _batched_target(
    x: Tensor, matrix: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int | None
) -> tuple[Tensor, torch.dtype]:
    """The target and the loss's dtype, after the checks that `cross_entropy` would make with the logits."""
    logits = x.new_empty(()).expand(*x.shape[:-1], *matrix.shape[:-1])
    check_companion("target", target, logits)
    dtype = loss_dtype(logits)
    has_probabilities = target.dim() == logits.dim() and target.shape == logits.shape
    if not has_probabilities:
        check_labels(logits, target)
    elif ignore_index is not None:
        raise RuntimeError(f"{_NAME}: ignore_index cannot be given with a target that holds probabilities")
    else:
        check_probabilities(target, _USUAL_IGNORE_INDEX)
        dtype = torch.promote_types(dtype, target.dtype)
    if x.dim() == 1:
        logits, target = logits.unsqueeze(0), target.unsqueeze(0) if has_probabilities else target.view(1)
    if weight is not None:
        check_weight(logits, weight, has_probabilities)
        dtype = torch.promote_types(dtype, weight.dtype)
    return target, dtype


def _summed_in_forward(reduction: str, *tensors: Tensor | None) -> list[bool]:
    """Of the input, the matrix and the bias. If backward has to make the logits again, forward leaves all to it."""
    needed = [torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors]
    return [False] * 3 if reduction == "none" or any(needed[3:]) else needed[:3]


def _problem(
    x: Tensor, matrix: Tensor, bias: Tensor | None, target: Tensor, weight: Tensor | None, copy: Tensor | None,
    reduction: str, ignore_index: int, smoothing: float, dtype: torch.dtype, chunk_size: int, aspect_divisor: int,
) -> linear.Problem:  # fmt: skip
    (count, features), width = x.shape, math.prod(matrix.shape[:-1])
    rows = requested_rows(chunk_size, aspect_divisor, count, features, width) or chunk_rows(target_of(x), count, width)
    matrix = matrix if copy is None else copy
    # A copy that flattening needs is made once, and not for each chunk.
    matrix = matrix.flatten(0, -2).view(matrix.shape)
    return linear.Problem(x, matrix, bias, target, weight, reduction, ignore_index, smoothing, dtype, rows)


def _run(*args: Any) -> Gradients:
    problem = _problem(*args[:-1])
    sums = linear.empty_sums(problem.x, problem.matrix, args[-1])
    try:
        return *linear.sweep(problem, sums), *_without_none(problem.x, sums)
    except KernelAssertionError:
        raise label_error(problem.target, len(problem.matrix), problem.ignore_index) from None


def _fake(x: Tensor, matrix: Tensor, *rest: Any) -> Gradients:
    reduction, _, _, dtype, _, _, wanted = rest[4:]
    return *linear.empty_loss(x, matrix, reduction, dtype), *_without_none(x, linear.empty_sums(x, matrix, wanted))


def _without_none(x: Tensor, sums: Gradients) -> list[Tensor]:
    """`torch.vmap` can loop only over an operator whose results are all tensors."""
    return [x.new_empty(0) if total is None else total for total in sums]


def _save(ctx: Any, output: Gradients, *args: Any) -> None:
    ctx.mark_non_differentiable(*output[1:])
    needed, ctx.options = ctx.needs_input_grad[:5], args[6:-1]
    ctx.has_sums = ctx.options[0] != "none" and list(needed) == [*args[-1], False, False]
    if ctx.has_sums:
        sums = [total if want else None for total, want in zip(output[2:], args[-1], strict=True)]
        # Backward reads no input. It takes the differentiable ones so that a second derivative raises an error.
        ctx.save_for_backward(*args[:3], output[1], *sums)
    else:
        ctx.save_for_backward(*args[:6])


def _backward(ctx: Any, grad: Tensor, *_: None) -> Gradients:
    if ctx.has_sums:
        return _finish(grad, *ctx.saved_tensors)
    return _recompute(grad, *ctx.saved_tensors, *ctx.options, ctx.needs_input_grad[:5])


def _empty_gradients(tensors: Sequence[Tensor | None], wanted: Sequence[bool]) -> Gradients:
    pairs = zip(tensors, wanted, strict=False)
    return tuple(in_huge_pages(x.new_empty(x.shape)) if want and x is not None else None for x, want in pairs)


def _fake_finish(grad: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None, _: Tensor, *sums: Any) -> Gradients:
    return _empty_gradients((x, matrix, bias), [total is not None for total in sums])


def _run_finish(grad: Tensor, x: Tensor, matrix: Tensor, bias: Tensor | None, divisor: Tensor, *sums: Any) -> Gradients:
    gradients, factor = _fake_finish(grad, x, matrix, bias, divisor, *sums), grad.to(divisor.dtype) / divisor
    for gradient, total in zip(gradients, sums, strict=True):
        if gradient is not None:
            linear.rescale_into(gradient, total, factor)
    return gradients


def _run_recompute(grad: Tensor, *args: Any) -> Gradients:
    problem, wanted = _problem(*args[:-1]), args[-1]
    sums = linear.empty_sums(problem.x, problem.matrix, wanted[:3])
    dtarget = problem.target.new_empty(problem.target.shape) if wanted[3] else None
    wide = torch.promote_types(problem.dtype, torch.float32)
    dweight = grad.new_empty(len(problem.matrix), dtype=wide) if wanted[4] else None
    _, divisor = linear.sweep(problem, sums, grad, (dtarget, dweight))
    # Gradients of single rows are in the sums already.
    left = torch.ones_like(divisor) if problem.reduction == "none" else grad
    x, matrix, bias, _, weight = args[:5]
    layer = _run_finish(left, x, matrix, bias, divisor, *sums)
    return *layer, dtarget, None if dweight is None else dweight.to(weight.dtype)


# `copy` is read in place of `matrix`.
_ARGUMENTS = (
    "Tensor x, Tensor matrix, Tensor? bias, Tensor target, Tensor? weight, Tensor? copy, str reduction, "
    "SymInt ignore_index, float smoothing, ScalarType dtype, SymInt chunk_size, int aspect_divisor"
)
# Gives the loss, and then a divisor and the sums from which the `wanted` gradients follow by scaling.
_linear_cross_entropy = define(
    f"linear_cross_entropy({_ARGUMENTS}, bool[3] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    run=_run,
    fake=_fake,
    save=_save,
    backward=_backward,
)
_finish = define(
    "linear_cross_entropy_finish(Tensor grad, Tensor x, Tensor matrix, Tensor? bias, Tensor divisor, "
    "Tensor? x_sum, Tensor? matrix_sum, Tensor? bias_sum) -> (Tensor?, Tensor?, Tensor?)",
    run=_run_finish,
    fake=_fake_finish,
)
_recompute = define(
    f"linear_cross_entropy_backward(Tensor grad, {_ARGUMENTS}, bool[] wanted) "
    "-> (Tensor?, Tensor?, Tensor?, Tensor?, Tensor?)",
    run=_run_recompute,
    fake=lambda grad, *args: _empty_gradients(args[:5], args[-1]),
)
