"""Grouped matrix products, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.dense.gemm import multiply
from tilewright.kernels.dense.grouped_gemm import multiply_groups
from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.ops.checks import NARROW_DTYPES, autocast, autocast_dtype, check_floats, device_mismatch
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Like `torch.nn.functional.grouped_mm`, with any strides. `offs` holds the end of each group.

    Rows or columns after the last group give zeros, and get zero gradients.
    """
    dtype = autocast_dtype(mat_a)
    a, b = autocast(mat_a, dtype), autocast(mat_b, dtype)
    check_floats("grouped_mm", mat_a=a, mat_b=b)
    if bias is not None:
        raise RuntimeError("grouped_mm: as in PyTorch, bias is not supported")
    if not (out_dtype in (None, a.dtype) or (out_dtype == torch.float32 and a.dtype in NARROW_DTYPES)):
        raise RuntimeError(f"grouped_mm: out_dtype must be {a.dtype}, or float32 for 16-bit operands, not {out_dtype}")
    if offs is not None and not isinstance(offs, Tensor):
        raise TypeError(f"grouped_mm: offs must be a Tensor, not {type(offs).__name__}")
    if offs is not None and offs.device != a.device:
        raise device_mismatch("grouped_mm", "mat_a", a, "offs", offs)
    return _grouped_mm(a, b, offs, out_dtype or a.dtype)


def _result_shape(a: Spec, b: Spec, offs: Spec | None) -> tuple[int, ...]:
    stacks = [x.shape[0] for x in (a, b) if x.ndim == 3]
    if a.ndim not in (2, 3) or b.ndim not in (2, 3) or a.shape[-1] != b.shape[-2]:
        problem = "mat_a and mat_b must be 2D or 3D, and their contraction dimensions must match"
    elif (offs is None) != (len(stacks) == 2):
        problem = "offs must be given if a matrix is 2D, and not if both are 3D"
    elif offs is not None and (offs.ndim != 1 or offs.dtype != torch.int32):
        problem = f"offs must be 1D and int32, not {offs.ndim}D and {offs.dtype}"
    else:
        groups = stacks[0] if offs is None else offs.shape[0]
        if all(count == groups for count in stacks):
            return (a.shape[-2], b.shape[-1]) if len(stacks) == 1 else (groups, a.shape[-2], b.shape[-1])
        problem = f"a 3D operand must have a matrix for each of the {groups} groups"
    raise RuntimeError(f"grouped_mm: {problem}. mat_a is {list(a.shape)} and mat_b is {list(b.shape)}")


@planned
def _plan(plan: Plan, a: Spec, b: Spec, offs: Spec | None, dtype: torch.dtype) -> Iterator[Spec]:
    yield (out := plan.empty(_result_shape(a, b, offs), dtype))
    if offs is None:
        multiply(plan, a, b, Epilogue(out))
    else:
        multiply_groups(plan, a, b, plan.contiguous(offs), out)


def _run(a: Tensor, b: Tensor, offs: Any, dtype: torch.dtype) -> Any:
    try:
        return _plan(a, b, offs, dtype)
    except KernelAssertionError:
        length = b.shape[1] if a.dim() == 3 else a.shape[0] if b.dim() == 3 else a.shape[1]
        raise RuntimeError(
            f"grouped_mm: offs must never fall, and must lie from 0 to {length}, but is {offs}"
        ) from None


def _product_like(like: Tensor, left: Tensor, right: Tensor, offs: Tensor | None) -> Tensor:
    """Stored by columns if `like` is, as a transposed weight's gradient should be."""
    if like.dim() == 3 and like.mT.is_contiguous():
        return _grouped_mm(right.mT, left.mT, offs, like.dtype).mT
    return _grouped_mm(left, right, offs, like.dtype)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    a, b, offs = ctx.saved_tensors
    grad = grad.to(a.dtype)
    return (
        _product_like(a, grad, b.mT, offs) if ctx.needs_input_grad[0] else None,
        _product_like(b, a.mT, grad, offs) if ctx.needs_input_grad[1] else None,
    )


_grouped_mm: Any = define(
    "grouped_mm(Tensor a, Tensor b, Tensor? offs, ScalarType dtype) -> Tensor",
    run=_run,
    fake=_plan.fake,
    save=lambda ctx, out, a, b, offs, dtype: ctx.save_for_backward(a, b, offs),
    backward=_backward,
)
