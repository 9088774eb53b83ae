"""Softmax and log-softmax."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from tilewright.kernels.dense.curvature import softmax_double_backward
from tilewright.kernels.dense.softmax import softmax_backward, softmax_forward
from tilewright.ops.checks import NARROW_DTYPES, autocast_dtype, check_floats, is_integer
from tilewright.ops.library import define


def softmax(
    input: torch.Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Like `torch.nn.functional.softmax`."""
    return _normalize("softmax", input, dim, _stacklevel, dtype)


def log_softmax(
    input: torch.Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """Like `torch.nn.functional.log_softmax`."""
    return _normalize("log_softmax", input, dim, _stacklevel, dtype)


def _normalize(
    function: str, input: torch.Tensor, dim: int | None, stacklevel: int, dtype: torch.dtype | None
) -> torch.Tensor:
    if not isinstance(input, torch.Tensor):
        raise TypeError(f"{function}: input must be a Tensor, not {type(input).__name__}")
    if dim is None:
        if not torch.compiler.is_compiling():
            warnings.warn(f"Implicit dimension choice for {function} is deprecated. Pass dim.", stacklevel=stacklevel)
        dim = 0 if input.dim() in (0, 1, 3) else 1
    if not is_integer(dim):
        raise TypeError(f"{function}: dim must be an int, not {type(dim).__name__}")
    rank = max(input.dim(), 1)
    if not -rank <= dim < rank:
        raise IndexError(f"{function}: dim must be in the range [{-rank}, {rank - 1}], but got {dim}")

    is_narrow = input.dtype in NARROW_DTYPES
    if dtype is None:
        # Autocast widens softmax on a GPU, and leaves it alone on a CPU.
        dtype = torch.float32 if is_narrow and input.is_cuda and autocast_dtype(input) is not None else input.dtype
    # The kernel widens 16 bits to float32 as it loads.
    if dtype != input.dtype and not (is_narrow and dtype == torch.float32):
        input = input.to(dtype)
    check_floats(function, input=input)
    return _softmax(input, dim % rank, function == "log_softmax", dtype)


def _save(ctx: Any, y: torch.Tensor, x: torch.Tensor, dim: int, log: bool, dtype: torch.dtype) -> None:
    ctx.save_for_backward(y)
    ctx.options = dim, log, x.dtype


def _save_backward(ctx: Any, dx: torch.Tensor, grad: torch.Tensor, y: torch.Tensor, *options: Any) -> None:
    ctx.save_for_backward(grad, y)
    ctx.options = options[:2]


_softmax = define(
    "softmax(Tensor x, int dim, bool log, ScalarType dtype) -> Tensor",
    run=softmax_forward,
    save=_save,
    backward=lambda ctx, grad: _softmax_backward(grad, *ctx.saved_tensors, *ctx.options),
)
_softmax_backward: Any = define(
    "softmax_backward(Tensor grad, Tensor y, int dim, bool log, ScalarType dtype) -> Tensor",
    run=softmax_backward,
    save=_save_backward,
    backward=lambda ctx, outer: _softmax_double_backward(outer, *ctx.saved_tensors, *ctx.options),
)
_softmax_double_backward: Any = define(
    "softmax_double_backward(Tensor outer, Tensor grad, Tensor y, int dim, bool log) -> (Tensor, Tensor)",
    run=softmax_double_backward,
)
