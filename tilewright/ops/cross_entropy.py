"""Cross entropy. `linear_cross_entropy` shares its checks."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.dense.cross_entropy import cross_entropy_backward, cross_entropy_forward
from tilewright.kernels.dense.cross_entropy_curvature import cross_entropy_double_backward
from tilewright.ops.checks import FLOAT_DTYPES, NARROW_DTYPES, autocast_dtype, check_floats, device_mismatch, is_integer
from tilewright.ops.library import define

_REDUCTIONS = ("none", "mean", "sum")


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
    loss, _ = cross_entropy_operator(x, target, weight, reduction, ignore_index, smoothing, dtype)
    return loss.squeeze(0) if input.dim() == 1 and reduction == "none" else loss


def checked_reduction(reduction: str) -> str:
    """Like torch, raises for an unknown name and warns of an old one."""
    if reduction in _REDUCTIONS:
        return reduction
    if reduction != "elementwise_mean":
        raise ValueError(f"{reduction} is not a valid value for reduction")
    if not torch.compiler.is_compiling():
        warnings.warn("reduction='elementwise_mean' is deprecated. Use reduction='mean'", stacklevel=3)
    return "mean"


def checked_smoothing(function: str, amount: float) -> float:
    """PyTorch takes a negative amount as none."""
    if amount > 1:
        raise RuntimeError(f"{function}: label_smoothing must be between 0.0 and 1.0, but got {amount}")
    return amount if amount > 0 else 0.0


def checked_target(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int
) -> tuple[Tensor, torch.dtype]:
    """The target, with a batch even if the logits have none, and the loss's dtype."""
    _check_companion("target", target, logits)
    dtype = _loss_dtype(logits)
    has_probabilities = logits.dim() == target.dim() and logits.shape == target.shape
    if has_probabilities:
        _check_probabilities(target, ignore_index)
        dtype = torch.promote_types(dtype, target.dtype)
    if logits.dim() == 0:
        raise IndexError("cross_entropy: input needs a dimension of classes, but is a scalar")
    if not has_probabilities:
        _check_labels(logits, target)
    if logits.dim() == 1:
        logits, target = logits.unsqueeze(0), target.unsqueeze(0) if has_probabilities else target.view(1)
    if weight is not None:
        _check_weight(logits, weight, has_probabilities)
        dtype = torch.promote_types(dtype, weight.dtype)
    return target, dtype


def label_error(target: Tensor, classes: int, ignore_index: int) -> IndexError:
    labels = target.long()
    wrong = labels[(labels != ignore_index) & ((labels < 0) | (labels >= classes))]
    return IndexError(f"Target {int(wrong[0])} is out of bounds for {classes} classes")


def _loss_dtype(tensor: Tensor) -> torch.dtype:
    """Autocast asks for float32. The kernels widen what they load, so no input needs a copy."""
    is_narrow = tensor.dtype in NARROW_DTYPES
    return torch.float32 if is_narrow and autocast_dtype(tensor) is not None else tensor.dtype


def _check_companion(name: str, tensor: Tensor, input: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"cross_entropy: {name} must be a Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise NotImplementedError(f"cross_entropy: {name} must be a dense tensor, not a sparse or nested one")
    if tensor.device != input.device:
        raise device_mismatch("cross_entropy", "input", input, name, tensor)


def _check_probabilities(target: Tensor, ignore_index: int) -> None:
    if target.dtype not in FLOAT_DTYPES:
        raise RuntimeError(
            f"cross_entropy: a target of the input's shape holds probabilities and must be float, not {target.dtype}"
        )
    if ignore_index >= 0:
        raise RuntimeError("cross_entropy: ignore_index is not supported for a target that holds probabilities")


def _check_labels(input: Tensor, target: Tensor) -> None:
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


def _check_weight(input: Tensor, weight: Tensor, has_probabilities: bool) -> None:
    _check_companion("weight", weight, input)
    if weight.dim() != 1 or weight.shape[0] != input.shape[1]:
        raise RuntimeError(
            f"cross_entropy: weight needs a value for each of {input.shape[1]} classes, "
            f"but has shape {list(weight.shape)}"
        )
    if has_probabilities:
        return
    if _loss_dtype(weight) != _loss_dtype(input):
        raise RuntimeError(
            f"cross_entropy: input and weight must have the same dtype, but got {input.dtype} and {weight.dtype}"
        )
    if weight.requires_grad and torch.is_grad_enabled():
        raise RuntimeError("cross_entropy: weight is not differentiable when the target holds class indices")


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
    dx, dtarget, dweight_terms = cross_entropy_gradients(grad, *ctx.saved_tensors, *ctx.options, wanted)
    return dx, dtarget, _weight_gradient(dweight_terms)


def _weight_gradient(terms: Tensor | None) -> Tensor | None:
    return None if terms is None else terms.sum([0, *range(2, terms.dim())])


def _save_backward(ctx: Any, results: Any, *args: Any) -> None:
    ctx.save_for_backward(*args[:5])
    ctx.options = args[5:8]


def _double_backward(ctx: Any, *outers: Tensor | None) -> tuple[Tensor | None, ...]:
    wanted = ctx.needs_input_grad[2:4]
    *grads, dweight_terms = _cross_entropy_double_backward(*outers, *ctx.saved_tensors, *ctx.options, wanted)
    return *grads, _weight_gradient(dweight_terms)


_OPERANDS = (
    "Tensor grad, Tensor x, Tensor target, Tensor? weight, Tensor stats, str reduction, SymInt ignore_index, "
    "float smoothing"
)
cross_entropy_operator = define(
    "cross_entropy(Tensor x, Tensor target, Tensor? weight, str reduction, SymInt ignore_index, float smoothing, "
    "ScalarType dtype) -> (Tensor, Tensor)",
    run=_run,
    fake=cross_entropy_forward.fake,
    save=_save,
    backward=_backward,
)
cross_entropy_gradients = define(
    f"cross_entropy_backward({_OPERANDS}, bool[3] wanted) -> (Tensor?, Tensor?, Tensor?)",
    run=cross_entropy_backward,
    save=_save_backward,
    backward=_double_backward,
)
_cross_entropy_double_backward: Any = define(
    f"cross_entropy_double_backward(Tensor? of_logits, Tensor? of_target, Tensor? of_weight_terms, {_OPERANDS}, "
    "bool[2] wanted) -> (Tensor, Tensor, Tensor?, Tensor?)",
    run=cross_entropy_double_backward,
)
