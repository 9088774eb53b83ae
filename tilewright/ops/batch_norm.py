"""Batch normalisation."""

from __future__ import annotations

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.dense.norm import batch
from tilewright.kernels.shared.activations import ACTIVATIONS
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.checks import check_activation, check_floats, device_mismatch
from tilewright.ops.elementwise import activate, activation_backward
from tilewright.ops.library import define
from tilewright.ops.norm_curvature import Shapes, differentiate_backward


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
    *,
    activation: str | None = None,
) -> Tensor:
    """Like `torch.nn.functional.batch_norm`, followed by `activation`."""
    if isinstance(input, Tensor) and input.dim() == 1 and input.numel() == 0:
        # Torch takes this for an empty batch of however many channels.
        terms = running_mean, running_var, weight, bias
        channels = next((each.numel() for each in terms if isinstance(each, Tensor)), 1)
        return batch_norm(input.view(0, channels), *terms, training, momentum, eps, activation=activation).view(0)
    mean, variance, weight, bias = checked_terms(
        input, running_mean, running_var, weight, bias, training, momentum, eps, activation
    )
    if training and input.shape[0] == 1 and input.shape[2:].numel() == 1:
        raise ValueError(f"Expected more than 1 value per channel when training, got input size {input.shape}")
    if not training and mean is not None and variance is not None:
        return _with_statistics(input, weight, bias, mean, variance, eps, activation)

    if mean is None or variance is None or not input.numel():
        return _of_batch(input, weight, bias, eps, activation)[0]
    momentum = momentum.to(input.device).reshape(()) if isinstance(momentum, Tensor) else momentum
    if torch.compiler.is_compiling():
        y, batch_mean, batch_variance = _of_batch(input, weight, bias, eps, activation)
        _move_in_graph(mean, batch_mean, momentum)
        _move_in_graph(variance, batch_variance + batch_variance / (input.numel() // input.shape[1] - 1), momentum)
        return y
    rates = (momentum, 0.0) if isinstance(momentum, Tensor) else (None, momentum)
    return _of_batch_tracked(input, weight, bias, mean, variance, *rates, eps, activation)[0]


def checked_terms(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
    activation: str | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """The running statistics, the weight and the bias, each of one dimension."""
    check_floats("batch_norm", input=input)
    check_activation("batch_norm", activation)
    _check_settings(input, training, momentum, eps)
    weight, bias = _per_channel("weight", weight, input), _per_channel("bias", bias, input)
    mean, variance = _per_channel("running_mean", running_mean, input), _per_channel("running_var", running_var, input)
    _check_running(input, mean, variance, training)
    return mean, variance, weight, bias


def _move_in_graph(running: Tensor, value: Tensor, momentum: float | Tensor) -> None:
    """Not in the operator: a checkpointed backward graph runs that again, after later calls have moved `running`."""
    running.copy_(momentum * value + (1 - momentum) * running.to(value.dtype))


def _check_settings(x: Tensor, training: bool, momentum: float | Tensor, eps: float) -> None:
    for name, value in (("momentum", momentum), ("eps", eps)):
        if not (value.numel() == 1 if isinstance(value, Tensor) else isinstance(value, (float, int, Real))):
            raise TypeError(f"batch_norm: {name} must be a float, not {type(value).__name__}")
    if x.dim() < 2:
        error = IndexError if training else RuntimeError
        raise error(f"batch_norm: input must have a batch and a channel dimension, but has shape {list(x.shape)}")
    if eps < 0 or (training and eps == 0):
        least = "positive during training" if training else "non-negative"
        raise ValueError(f"batch_norm: eps must be {least}, but got {eps}")


def _per_channel(name: str, tensor: Tensor | None, x: Tensor) -> Tensor | None:
    if tensor is None:
        return None
    if not isinstance(tensor, Tensor):
        raise TypeError(f"batch_norm: {name} must be a Tensor or None, not {type(tensor).__name__}")
    if tensor.dtype != x.dtype and tensor.dtype != accumulator_dtype(x.dtype):
        allowed = f"{x.dtype} or torch.float32" if x.element_size() == 2 else x.dtype
        raise RuntimeError(f"batch_norm: input is {x.dtype}, so {name} must be {allowed}, not {tensor.dtype}")
    if tensor.device != x.device:
        raise device_mismatch("batch_norm", "input", x, name, tensor)
    if tensor.numel() != x.shape[1]:
        raise RuntimeError(f"batch_norm: {name} should contain {x.shape[1]} elements, not {tensor.numel()}")
    if tensor.dim() == 1:
        return tensor
    if name.startswith("running"):
        raise RuntimeError(f"batch_norm: {name} must have one dimension, but has shape {list(tensor.shape)}")
    return tensor.reshape(-1)


def _check_running(x: Tensor, mean: Tensor | None, variance: Tensor | None, training: bool) -> None:
    if mean is None or variance is None:
        if not training and x.numel():
            raise RuntimeError("batch_norm: running_mean and running_var must be defined in evaluation mode")
        if mean is not None or variance is not None:
            raise ValueError("batch_norm: running_mean and running_var must either both be None or neither be None")
    elif (mean.requires_grad or variance.requires_grad) and torch.is_grad_enabled():
        raise RuntimeError("batch_norm is not differentiable with respect to running_mean and running_var. Detach them")


def _run_tracked(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, running_mean: Tensor, running_var: Tensor,
    momentum_tensor: Tensor | None, momentum: float, eps: float, activation: str | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    torch.autograd.graph.increment_version((running_mean, running_var))
    running = batch.Running(running_mean, running_var, momentum_tensor)
    return batch.train(x, weight, bias, eps, activation, running, momentum)


def _save_of_batch(ctx: Any, output: tuple[Tensor, ...], x: Tensor, weight: Any, bias: Any, *rest: Any) -> None:
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(x, weight, bias, *output[1:])
    ctx.of_batch, ctx.options = True, rest[-2:]


def _save_with_statistics(
    ctx: Any, y: Tensor, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, *options: Any
) -> None:
    # A training call may move the running statistics before this one's backward pass.
    ctx.save_for_backward(x, weight, bias, mean.clone(), variance.clone())
    ctx.of_batch, ctx.options = False, options


def _differentiate(ctx: Any, grad: Tensor, *_: Any) -> tuple[Tensor | None, ...]:
    x, *terms = ctx.saved_tensors
    needed, (eps, activation) = ctx.needs_input_grad[:3], ctx.options
    if activation is not None and torch.is_grad_enabled():
        # A second derivative needs the activation as a step of its own.
        saved = _of_batch(x, *terms[:2], eps, None)[0] if ctx.of_batch else _with_statistics(x, *terms, eps, None)
        if ACTIVATIONS[activation].saves_result:
            saved = activate(saved, None, None, activation, 0.0)
        grad, activation = activation_backward(grad, saved, activation), None
    found = _backward(grad, x, ctx.of_batch, needed[0], needed[1] or needed[2], *terms, eps, activation)
    return tuple(gradient if wanted else None for gradient, wanted in zip(found, needed, strict=True))


def _save_backward(ctx: Any, results: Any, grad: Tensor, x: Tensor, *rest: Any) -> None:
    ctx.of_batch, _, _, weight, _, mean, variance, ctx.eps, ctx.activation = rest
    ctx.save_for_backward(grad, x, weight, mean, variance)


def _double_backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    if ctx.activation is not None:
        raise NotImplementedError("tilewright.batch_norm_backward has no derivative with a fused activation")
    grad, x, weight, mean, variance = ctx.saved_tensors
    per_channel = (x.shape[1], *[1] * (x.dim() - 2))
    shapes, statistics = Shapes(x.shape, per_channel, per_channel), (mean, None, variance)
    # A result that was not asked for is empty.
    given = [each if each is not None and each.numel() else None for each in incoming]
    dgrad, dx, dweight = differentiate_backward(shapes, given, grad, x, weight, statistics, ctx.eps, not ctx.of_batch)
    return dgrad, dx, None, None, None, dweight


_TRANSFORM = "Tensor? weight, Tensor? bias, Tensor mean, Tensor variance, float eps, str? activation"
_with_statistics = define(
    f"batch_norm_eval(Tensor x, {_TRANSFORM}) -> Tensor",
    run=batch.evaluate,
    save=_save_with_statistics,
    backward=_differentiate,
)
# The results are y, and the batch's mean and variance.
_of_batch = define(
    "batch_norm(Tensor x, Tensor? weight, Tensor? bias, float eps, str? activation) -> (Tensor, Tensor, Tensor)",
    run=batch.train,
    save=_save_of_batch,
    backward=_differentiate,
)
# It moves the running statistics itself, as torch's does. Checkpointing stops its rerun once the last tensor is saved.
_of_batch_tracked = define(
    "batch_norm_tracked(Tensor x, Tensor? weight, Tensor? bias, Tensor(a!) running_mean, Tensor(b!) running_var, "
    "Tensor? momentum_tensor, float momentum, float eps, str? activation) -> (Tensor, Tensor, Tensor)",
    run=_run_tracked,
    fake=lambda x, weight, bias, *rest: batch.train.fake(x, weight, bias, *rest[-2:]),
    save=_save_of_batch,
    backward=_differentiate,
)
_backward: Any = define(
    f"batch_norm_backward(Tensor grad, Tensor x, bool of_batch, bool for_input, bool for_affine, {_TRANSFORM}) "
    "-> (Tensor, Tensor, Tensor)",
    run=batch.backward,
    save=_save_backward,
    backward=_double_backward,
)
