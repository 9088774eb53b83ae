"""Cross entropy."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.dense.cross_entropy import cross_entropy_backward, cross_entropy_forward
from tilewright.ops.checks import check_floats, is_integer
from tilewright.ops.cross_entropy_checks import checked_reduction, checked_smoothing, checked_target, label_error
from tilewright.ops.library import define


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """Like `torch.nn.functional.cross_entropy`, without storing the log-probabilities."""
    if size_average is not None or reduce is not None:
        reduction = torch.nn.L1Loss(size_average, reduce).reduction
    reduction = checked_reduction(reduction)
    if not is_integer(ignore_index):
        raise TypeError(f"cross_entropy: ignore_index must be an int, not {type(ignore_index).__name__}")
    smoothing = checked_smoothing("cross_entropy", label_smoothing)
    check_floats("cross_entropy", input=input)
    target, dtype = checked_target(input, target, weight, ignore_index)
    x = input.unsqueeze(0) if input.dim() == 1 else input
    loss, _ = _cross_entropy(x, target, weight, reduction, ignore_index, smoothing, dtype)
    return loss.squeeze(0) if input.dim() == 1 and reduction == "none" else loss


def _run(x: Tensor, target: Tensor, weight: Tensor | None, reduction: str, ignore_index: int, *options: Any) -> Any:
    try:
        return cross_entropy_forward(x, target, weight, reduction, ignore_index, *options)
    except KernelAssertionError:
        raise label_error(target, x.shape[1], ignore_index) from None


def _save(ctx: Any, output: tuple[Tensor, Tensor], *args: Any) -> None:
    (_, stats), (x, target, weight, *ctx.options, _dtype) = output, args
    ctx.mark_non_differentiable(stats)
    ctx.save_for_backward(x, target, weight, stats)


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[:3]
    dx, dtarget, dweight_terms = _cross_entropy_backward(grad, *ctx.saved_tensors, *ctx.options, wanted)
    return dx, dtarget, None if dweight_terms is None else dweight_terms.sum([0, *range(2, dweight_terms.dim())])


_cross_entropy = define(
    "cross_entropy(Tensor x, Tensor target, Tensor? weight, str reduction, SymInt ignore_index, float smoothing, "
    "ScalarType dtype) -> (Tensor, Tensor)",
    run=_run,
    fake=cross_entropy_forward.fake,
    save=_save,
    backward=_backward,
)
_cross_entropy_backward = define(
    "cross_entropy_backward(Tensor grad, Tensor x, Tensor target, Tensor? weight, Tensor stats, str reduction, "
    "SymInt ignore_index, float smoothing, bool[3] wanted) -> (Tensor?, Tensor?, Tensor?)",
    run=cross_entropy_backward,
)
