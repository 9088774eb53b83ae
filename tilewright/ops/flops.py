"""Lets `FlopCounterMode` count our dense products, convolutions and attention, by its rules for torch's own."""

from __future__ import annotations

from math import prod
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

Shape = torch.Size


def _gemm(a: Shape, b: Shape, *_: Any, **__: Any) -> int:
    return 2 * prod(a) * b[-1]


def _linear(x: Shape, weight: Shape, *_: Any, **__: Any) -> int:
    return 2 * prod(x) * weight[0]


def _linear_backward(grad: Shape, x: Shape | None, weight: Shape | None, *_: Any, **__: Any) -> int:
    return sum(2 * prod(grad) * each[-1] for each in (x, weight) if each is not None)


def _grouped(a: Shape, b: Shape, *_: Any, **__: Any) -> int:
    """As if the groups took all the rows, since the offsets are never read."""
    return 2 * prod(a[-2:] if len(b) == 2 else a) * b[-1]


def _convolution(x: Shape, weight: Shape, *_: Any, out_shape: Any, **__: Any) -> int:
    return 2 * prod(out_shape[0]) * prod(weight[1:])


def _transposed(x: Shape, weight: Shape, *_: Any, **__: Any) -> int:
    return 2 * prod(x) * prod(weight[1:])


def _weight_gradient(grad: Shape, *_: Any, out_shape: Shape, **__: Any) -> int:
    return 2 * prod(grad) * prod(out_shape[1:])


def _attention(q: Shape, k: Shape, v: Shape, *_: Any, **__: Any) -> int:
    """Hidden pairs count too."""
    return 2 * prod(q[:3]) * k[2] * (q[3] + v[3])


def _attention_backward(*arguments: Any, **_: Any) -> int:
    """The scores are computed again."""
    q, k, v = arguments[5:8]
    return 2 * prod(q[:3]) * k[2] * (3 * q[3] + 2 * v[3])


def _linear_loss(x: Shape, matrix: Shape, *others: Any, **_: Any) -> int:
    return 2 * prod(x[:-1]) * prod(matrix) * (1 + sum(others[-1][:2]))


def register() -> None:
    formulas = {
        "gemm": _gemm,
        "linear": _linear,
        "linear_backward": _linear_backward,
        "grouped_mm": _grouped,
        "conv2d": _convolution,
        "conv3d": _convolution,
        "conv_transpose": _transposed,
        "conv_input_grad": _transposed,
        "conv_weight_grad": _weight_gradient,
        "attention": _attention,
        "attention_backward": _attention_backward,
        "linear_cross_entropy": _linear_loss,
        "linear_cross_entropy_backward": lambda grad, *rest, **_: _linear_loss(*rest),
    }
    for name, formula in formulas.items():
        register_flop_formula(getattr(torch.ops.tilewright, name))(formula)
