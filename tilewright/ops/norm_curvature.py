"""The second derivative that all norms share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from tilewright.kernels.dense.curvature import norm_double_backward
from tilewright.ops.library import define


class Shapes(NamedTuple):
    """Views in which a norm's parameters and statistics broadcast against its input."""

    input: Sequence[int]
    parameters: Sequence[int]
    statistics: Sequence[int]


def differentiate_backward(
    shapes: Shapes, incoming: Sequence[Tensor | None], grad: Tensor, x: Tensor, weight: Tensor | None,
    statistics: Sequence[Tensor | None], eps: float | None = None, is_fixed: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:  # fmt: skip
    """The gradients of `grad`, `x` and `weight`, from the `incoming` ones of the backward pass's three results.

    `statistics` are the pivot, the shift and the spread of `norm_double_backward`.
    """
    outer, grad_view, x_view = _reshaped(shapes.input, incoming[0], grad, x)
    of_weight, of_bias, weight_view = _reshaped(shapes.parameters, *incoming[1:], weight)
    operands = grad_view, x_view, weight_view, *_reshaped(shapes.statistics, *statistics)
    dgrad, dx, dweight = _double_backward(outer, of_weight, of_bias, *operands, eps, is_fixed)
    return dgrad.reshape(x.shape), dx.reshape(x.shape), None if weight is None else dweight.view(weight.shape)


def _reshaped(shape: Sequence[int], *tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.reshape(shape) for each in tensors]


_double_backward: Any = define(
    "norm_double_backward(Tensor? outer, Tensor? of_weight, Tensor? of_bias, Tensor grad, Tensor x, Tensor? weight, "
    "Tensor? pivot, Tensor? shift, Tensor spread, float? eps, bool is_fixed) -> (Tensor, Tensor, Tensor?)",
    run=norm_double_backward,
)
