"""Resize signals, images and volumes. A signal is an image one row high."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from tilewright.kernels.dense.resampling import Stretch, resample
from tilewright.kernels.shared.layout import memory_format, prefers_channels_last
from tilewright.ops.checks import as_float, as_int, check_floats, is_integer, widened_on_gpu
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec

_NEAREST, _LINEAR = ("nearest", "nearest-exact"), ("linear", "bilinear", "trilinear")
MODES = (*_NEAREST, *_LINEAR)


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Like `torch.nn.functional.interpolate`, in its nearest and linear modes and without `antialias`."""
    check_floats("interpolate", input=input)
    if mode in _NEAREST and align_corners is not None:
        raise ValueError("interpolate: the align_corners option can only be set with the linear modes")
    sizes, factors = _checked_sizes(input, size, scale_factor, bool(recompute_scale_factor))
    _check_mode(mode, antialias, input.dim())
    if any(each <= 0 for each in (*input.shape[1:], *sizes)):
        raise RuntimeError(
            f"interpolate: only the batch may be empty, but the input is {list(input.shape)} and the size {sizes}"
        )
    x, options = widened_on_gpu(input), ("linear" if mode in _LINEAR else mode, bool(align_corners))
    if factors and mode in _NEAREST and any(factor % 1 for factor in factors):
        factors = _nearest_factors(x, sizes, factors, mode)
    if x.dim() > 3:
        return resize(x, sizes, factors, *options, False, prefers_channels_last(x))
    return resize(x.unsqueeze(2), [1, *sizes], factors and [1.0, *factors], *options, False, False).squeeze(2)


def _checked_sizes(x: Tensor, size: Any, scale_factor: Any, recomputes: bool) -> tuple[list[int], list[float] | None]:
    """The result's sizes, and the factors if it is they that place its positions."""
    if (size is None) == (scale_factor is None):
        raise ValueError("interpolate: exactly one of size and scale_factor should be defined")
    name, given = ("size", size) if scale_factor is None else ("scale_factor", scale_factor)
    axes = max(x.dim() - 2, 0)
    numbers = list(given) if isinstance(given, list | tuple) else [given] * axes
    if len(numbers) != axes:
        raise ValueError(f"interpolate: {name} needs a number for each of the axes {list(x.shape[2:])}, not {given}")
    if scale_factor is None:
        if not all(is_integer(each) for each in numbers):
            raise TypeError(f"interpolate: size must be an int or a sequence of ints, but got {size!r}")
        if recomputes:
            raise ValueError("interpolate: recompute_scale_factor is not meaningful with an explicit size")
        return [as_int(each) for each in numbers], None
    factors = [as_float("interpolate", name, each) for each in numbers]
    sizes = [math.floor(own * factor) for own, factor in zip(x.shape[2:], factors, strict=True)]
    return sizes, None if recomputes else factors


def _nearest_factors(x: Tensor, sizes: list[int], factors: list[float], mode: str) -> list[float]:
    """Some of PyTorch's kernels ignore the factor of an axis whose size stays the same, or doubles."""
    axes = list(zip(x.shape[2:], sizes, factors, strict=True))
    if x.is_cuda:
        return [1.0] * len(axes) if x.dim() == 4 and all(own == size for own, size, _ in axes) else factors
    is_by_pixels = x.dim() > 3 and x.shape[1] > 3 and x.is_contiguous(memory_format=memory_format(True, x.dim()))
    if mode != "nearest" or not (is_by_pixels or (x.dim() == 4 and sum(sizes) <= 128)):
        return factors
    return [1.0 if size == own else 2.0 if size == 2 * own else factor for own, size, factor in axes]


def _check_mode(mode: str, antialias: bool, rank: int) -> None:
    if mode not in MODES:
        raise NotImplementedError(f"interpolate: mode must be one of {', '.join(MODES)}, not {mode!r}")
    if antialias and (mode != "bilinear" or rank != 4):
        raise ValueError("interpolate: antialias is restricted to the bilinear mode and a 4D input")
    if antialias:
        raise NotImplementedError("interpolate: antialias=True is not supported")
    if rank not in (3, 4, 5):
        raise NotImplementedError(f"interpolate: only 3D, 4D and 5D inputs are supported, not {rank}D")
    if mode in _LINEAR and mode != _LINEAR[rank - 3]:
        raise NotImplementedError(f"interpolate: got {rank}D input, but {mode} mode needs {_LINEAR.index(mode) + 3}D")


def _stretch(inputs: int, outputs: int, factor: float | None, mode: str, align_corners: bool) -> Stretch:
    step = inputs / outputs if factor is None else 1 / factor
    if mode == "linear":
        if inputs == outputs:
            return Stretch(inputs, outputs, 1.0, 0.0, 0.0, False)
        if align_corners:
            return Stretch(inputs, outputs, (inputs - 1) / max(outputs - 1, 1), 0.0, 0.0, True)
        return Stretch(inputs, outputs, step, 0.5, 0.5, True)
    return Stretch(inputs, outputs, float(np.float32(step)), 0.0 if mode == "nearest" else 0.5, 0.0, False)


@planned
def _plan(
    plan: Plan, x: Spec, sizes: list[int], factors: list[float] | None, mode: str, align_corners: bool,
    transposed: bool, channels_last: bool,
) -> Iterator[Spec]:  # fmt: skip
    yield (y := plan.empty((*x.shape[:2], *sizes), x.dtype, memory_format(channels_last, x.ndim)))
    lengths = (sizes, x.shape[2:]) if transposed else (x.shape[2:], sizes)
    if min(*sizes, *x.shape[2:], *(factors or ())) <= 0:
        raise RuntimeError(f"interpolate: cannot resize {list(x.shape)} to {sizes} by the factors {factors}")
    given: Sequence[float | None] = [None] * len(sizes) if factors is None else factors
    axes = zip(*lengths, given, strict=True)
    stretches = [_stretch(inputs, outputs, factor, mode, align_corners) for inputs, outputs, factor in axes]
    resample(plan, x, y, stretches, transposed, channels_last)


def _save(ctx: Any, y: Tensor, x: Tensor, sizes: Any, *options: Any) -> None:
    *settings, transposed, channels_last = options
    ctx.options = x.shape[2:], *settings, not transposed, channels_last


# It is linear, so its gradient is its transpose.
resize: Any = define(
    "interpolate(Tensor x, SymInt[] sizes, float[]? factors, str mode, bool align_corners, bool transposed, "
    "bool channels_last) -> Tensor",
    run=_plan,
    save=_save,
    backward=lambda ctx, grad: resize(grad, *ctx.options),
)
