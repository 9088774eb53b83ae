"""Cross entropy."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.dense.cross_entropy import launcher
from tilewright.ops.checks import (
    check_floats,
    is_integer,
)
from tilewright.ops.cross_entropy_checks import (
    check_companion,
    check_labels,
    check_probabilities,
    check_weight,
    checked_reduction,
    label_error,
    loss_dtype,
)
from tilewright.ops.library import define


def cross_entropy(
    input: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> torch.Tensor:
    """Like `torch.nn.functional.cross_entropy`, without storing the log-probabilities."""
    if size_average is not None or reduce is not None:
        reduction = torch.nn.L1Loss(size_average, reduce).reduction
    reduction = checked_reduction(reduction)
    if not is_integer(ignore_index):
        raise TypeError(f"cross_entropy: ignore_index must be an int, not {type(ignore_index).__name__}")
    if label_smoothing > 1:
        raise RuntimeError(f"cross_entropy: label_smoothing must be between 0.0 and 1.0, but got {label_smoothing}")
    check_floats("cross_entropy", input=input)
    check_companion("target", target, input)
    has_probabilities = input.dim() == target.dim() and input.shape == target.shape
    if has_probabilities:
        check_probabilities(target, ignore_index)
    if input.dim() == 0:
        raise IndexError("cross_entropy: input needs a dimension of classes, but is a scalar")
    if not has_probabilities:
        check_labels(input, target)
    is_unbatched = input.dim() == 1
    if is_unbatched:
        input, target = input.unsqueeze(0), target.unsqueeze(0) if has_probabilities else target.view(1)

    dtype = loss_dtype(input)
    if has_probabilities:
        dtype = torch.promote_types(dtype, target.dtype)
    if weight is not None:
        check_weight(input, weight, has_probabilities)
        dtype = torch.promote_types(dtype, weight.dtype)
    # PyTorch takes a negative amount of smoothing as none.
    smoothing = label_smoothing if label_smoothing > 0 else 0.0
    loss = _cross_entropy(input, target, weight, reduction, ignore_index, smoothing, dtype)[0]
    return loss.squeeze(0) if is_unbatched and reduction == "none" else loss


def _run(
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor]:
    try:
        return launcher.cross_entropy(x, target, weight, reduction, ignore_index, smoothing, dtype)
    except KernelAssertionError:
        raise label_error(target, x.shape[1], ignore_index) from None


def _save(
    ctx: Any,
    output: tuple[torch.Tensor, torch.Tensor],
    x: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: str,
    ignore_index: int,
    smoothing: float,
    dtype: torch.dtype,
) -> None:
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(x, target, weight, output[1])
    ctx.options = reduction, ignore_index, smoothing


def _backward(ctx: Any, grad: torch.Tensor, _: None) -> tuple[torch.Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:3]
    dx, dtarget, dweight_terms = _cross_entropy_backward(grad, *ctx.saved_tensors, *ctx.options, wanted)
    return dx, dtarget, None if dweight_terms is None else dweight_terms.sum([0, *range(2, dweight_terms.dim())])


_cross_entropy = define(
    "cross_entropy(Tensor x, Tensor target, Tensor? weight, str reduction, SymInt ignore_index, float smoothing, "
    "ScalarType dtype) -> (Tensor, Tensor)",
    run=_run,
    fake=lambda x, target, weight, reduction, ignore, smoothing, dtype: launcher.empty_outputs(x, reduction, dtype),
    save=_save,
    backward=_backward,
)
_cross_entropy_backward = define(
    "cross_entropy_backward(Tensor grad, Tensor x, Tensor target, Tensor? weight, Tensor stats, str reduction, "
    "SymInt ignore_index, float smoothing, bool[3] wanted) -> (Tensor?, Tensor?, Tensor?)",
    run=launcher.cross_entropy_backward,
    fake=lambda grad, x, target, weight, stats, *options: launcher.empty_gradients(x, target, stats, options[-1]),
)
