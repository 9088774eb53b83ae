"""Group norm."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from tilewright.kernels.dense.norm.groups import group_norm_backward, group_norm_forward
from tilewright.kernels.shared.layout import prefers_channels_last
from tilewright.ops.checks import as_float, as_int, check_floats, is_integer
from tilewright.ops.library import define
from tilewright.ops.norm import result_dtype
from tilewright.ops.norm_curvature import Shapes, differentiate_backward


def group_norm(
    input: Tensor, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Like `torch.nn.functional.group_norm`."""
    check_floats("group_norm", input=input)
    dtype = result_dtype("group_norm", input, input.dtype, weight, bias)
    if not is_integer(num_groups):
        raise TypeError(f"group_norm: num_groups must be an int, not {type(num_groups).__name__}")
    groups = as_int(num_groups)
    _check_shapes(list(input.shape), groups, weight, bias)
    # On a GPU, torch's result is always contiguous.
    channels_last = not input.is_cuda and prefers_channels_last(input)
    return normalize_groups(input, weight, bias, groups, as_float("group_norm", "eps", eps), channels_last, dtype)[0]


def _check_shapes(shape: list[int], groups: int, weight: Tensor | None, bias: Tensor | None) -> None:
    if len(shape) < 2:
        raise RuntimeError(f"group_norm: the input must have a batch and channels, but has shape {shape}")
    if groups <= 0:
        error = RuntimeError if groups else ZeroDivisionError
        raise error(f"group_norm: num_groups must be positive, but got {groups}")
    channels, pixels = shape[1], math.prod(shape[2:])
    if shape[0] * channels // groups * pixels == 1:
        raise ValueError(f"group_norm: expected more than 1 value in a group, but got {groups} groups of shape {shape}")
    if channels == 0 or pixels == 0:
        raise RuntimeError(f"group_norm: only the batch may be empty, but the input has shape {shape}")
    if channels % groups:
        raise RuntimeError(f"group_norm: the input's {channels} channels must be divisible by num_groups, {groups}")
    for name, parameter in (("weight", weight), ("bias", bias)):
        if parameter is not None and parameter.shape != (channels,):
            raise RuntimeError(
                f"group_norm: {name} must have a value for each of {channels} channels, "
                f"but has shape {list(parameter.shape)}"
            )


def _save(ctx: Any, results: tuple[Tensor, Tensor], *args: Any) -> None:
    (_, statistics), (x, weight, bias, _groups, _eps, ctx.channels_last, _dtype) = results, args
    ctx.mark_non_differentiable(statistics)
    ctx.save_for_backward(x, weight, statistics)
    ctx.bias_dtype = None if bias is None else bias.dtype


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    (x, weight, statistics), (for_input, for_weight, for_bias, *_rest) = ctx.saved_tensors, ctx.needs_input_grad
    dtypes = weight.dtype if for_weight else None, ctx.bias_dtype if for_bias else None
    dx, dweight, dbias = _group_norm_backward(grad, x, weight, statistics, ctx.channels_last, *dtypes)
    return dx if for_input else None, dweight, dbias


def _double_backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
    grad, x, weight, statistics = ctx.saved_tensors
    (samples, _, groups), (scale, pivot, shift) = statistics.shape, statistics.unbind(1)
    members = x.shape[1] // max(groups, 1)
    shapes = Shapes((samples, groups, members, x.shape[2:].numel()), (groups, members, 1), (samples, groups, 1, 1))
    return differentiate_backward(shapes, incoming, grad, x, weight, (pivot, shift, scale))


normalize_groups = define(
    "group_norm(Tensor x, Tensor? weight, Tensor? bias, SymInt groups, float eps, bool channels_last, "
    "ScalarType dtype) -> (Tensor, Tensor)",
    run=group_norm_forward,
    save=_save,
    backward=_backward,
)
_group_norm_backward: Any = define(
    "group_norm_backward(Tensor grad, Tensor x, Tensor? weight, Tensor statistics, bool channels_last, "
    "ScalarType? weight_dtype, ScalarType? bias_dtype) -> (Tensor, Tensor?, Tensor?)",
    run=group_norm_backward,
    save=lambda ctx, results, *args: ctx.save_for_backward(*args[:4]),
    backward=_double_backward,
)
