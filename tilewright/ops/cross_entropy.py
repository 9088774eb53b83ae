"""Cross entropy."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import _reduction

from tilewright.kernels.cross_entropy import launcher
from tilewright.ops.checks import FLOAT_DTYPES, autocast_dtype, check_floats, is_integer
from tilewright.ops.library import define
from tilewright.runtime.errors import KernelAssertionError

REDUCTIONS = ("none", "mean", "sum")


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
        reduction = _reduction.legacy_get_string(size_average, reduce)
    if reduction not in REDUCTIONS:
        reduction = REDUCTIONS[_reduction.get_enum(reduction)]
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


def loss_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Autocast asks for float32. The kernels widen what they load, so no input needs a copy."""
    is_narrow = tensor.dtype in (torch.bfloat16, torch.float16)
    return torch.float32 if is_narrow and autocast_dtype(tensor) is not None else tensor.dtype


def check_companion(name: str, tensor: torch.Tensor, input: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"cross_entropy: {name} must be a Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise NotImplementedError(f"cross_entropy: {name} must be a dense tensor, not a sparse or nested one")
    if tensor.device != input.device:
        raise RuntimeError(
            "cross_entropy: expected all tensors to be on the same device, "
            f"but input is on {input.device} and {name} is on {tensor.device}"
        )


def check_probabilities(target: torch.Tensor, ignore_index: int) -> None:
    if target.dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            f"cross_entropy: a target of the input's shape holds probabilities and must be float, not {target.dtype}"
        )
    if ignore_index >= 0:
        raise RuntimeError("cross_entropy: ignore_index is not supported for a target that holds probabilities")


def check_labels(input: torch.Tensor, target: torch.Tensor) -> None:
    shape, found = input.shape, target.shape
    if len(shape) == 1:
        if len(found) == 1 and found[0] != 1:
            raise ValueError(f"cross_entropy: an unbatched input takes one target, but got {found[0]}")
        fits = len(found) <= 1
    else:
        if not found or found[0] != shape[0]:
            raise ValueError(f"cross_entropy: input has batch size {shape[0]}, but target has shape {list(found)}")
        fits = found[1:] == shape[2:]
    if not fits:
        raise RuntimeError(f"cross_entropy: a target of shape {list(found)} does not fit an input of {list(shape)}")
    if target.dtype != torch.int64 and (target.dtype != torch.uint8 or len(shape) > 2):
        raise RuntimeError(f"cross_entropy: a target that holds class indices must be int64, not {target.dtype}")


def check_weight(input: torch.Tensor, weight: torch.Tensor, has_probabilities: bool) -> None:
    check_companion("weight", weight, input)
    if weight.dim() != 1 or weight.shape[0] != input.shape[1]:
        raise RuntimeError(
            f"cross_entropy: weight needs a value for each of {input.shape[1]} classes, "
            f"but has shape {list(weight.shape)}"
        )
    if has_probabilities:
        return
    if loss_dtype(weight) != loss_dtype(input):
        raise RuntimeError(
            f"cross_entropy: input and weight must have the same dtype, but got {input.dtype} and {weight.dtype}"
        )
    if weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("cross_entropy: weight is not differentiable when the target holds class indices")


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
        labels, classes = target.long(), x.shape[1]
        wrong = labels[(labels != ignore_index) & ((labels < 0) | (labels >= classes))]
        raise IndexError(f"Target {int(wrong[0])} is out of bounds for {classes} classes") from None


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
