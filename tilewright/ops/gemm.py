"""Matrix products."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

from tilewright.kernels.dense.gemm import multiply
from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.kernels.shared.sums import sum_into
from tilewright.ops.broadcasting import broadcasts_to
from tilewright.ops.checks import autocast, autocast_dtype, check_floats
from tilewright.ops.elementwise import sum_to_shape
from tilewright.ops.epilogue import keeps_input, operands, saved_for_activation, through_activation
from tilewright.ops.library import define
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec
from tilewright.runtime.torch_private import unsafe_view

Tensor = torch.Tensor


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As `torch.matmul`."""
    dtype = autocast_dtype(input) if out is None else None
    a, b = autocast(input, dtype), autocast(other, dtype)
    check_floats("matmul", input=a, other=b)
    if a.dim() == 0 or b.dim() == 0:
        raise RuntimeError(f"matmul: both arguments need to be at least 1D, but they are {a.dim()}D and {b.dim()}D")
    columns = b.unsqueeze(1) if b.dim() == 1 else b
    _check_inner_sizes("matmul", a, columns)
    if columns.dim() == 2:
        product = _reshaped(_product(_as_rows(a), columns), (*a.shape[:-1], *b.shape[1:]))
    else:
        rows = a.unsqueeze(0) if a.dim() == 1 else a
        batch = torch.broadcast_shapes(rows.shape[:-2], b.shape[:-2])
        product = _reshaped(
            _product(_as_batch(rows, batch), _as_batch(b, batch)), (*batch, *a.shape[-2:-1], b.shape[-1])
        )
    return _deliver("matmul", product, out)


def bmm(input: Tensor, mat2: Tensor, *, out: Tensor | None = None) -> Tensor:
    """As `torch.bmm`."""
    dtype = autocast_dtype(input) if out is None else None
    a, b = autocast(input, dtype), autocast(mat2, dtype)
    check_floats("bmm", input=a, mat2=b)
    if a.dim() != 3 or b.dim() != 3 or a.shape[0] != b.shape[0]:
        raise RuntimeError(f"bmm: expected two 3D tensors of one batch size, but got {_size(a)} and {_size(b)}")
    _check_inner_sizes("bmm", a, b)
    return _deliver("bmm", _product(a, b), out)


def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    """As `torch.addmm`."""
    dtype = autocast_dtype(mat1) if out is None else None
    bias, a, b = autocast(input, dtype), autocast(mat1, dtype), autocast(mat2, dtype)
    check_floats("addmm", input=bias, mat1=a, mat2=b)
    if a.dim() != 2 or b.dim() != 2:
        raise RuntimeError(f"addmm: mat1 and mat2 must be matrices, but got {_size(a)} and {_size(b)}")
    _check_inner_sizes("addmm", a, b)
    _check_bias("addmm", bias, (a.shape[0], b.shape[1]))
    return _deliver("addmm", _gemm(a, b, bias, None, float(alpha), float(beta), None, False, None)[0], out)


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None) -> Tensor:
    """As `torch.nn.functional.linear`, followed by the activation of that name."""
    x, copy, bias = operands("linear", input, weight, bias, activation)
    # Ordinary calls have an operator of their own, with fewer arguments and no views around it.
    if activation is None and copy is None and _is_ordinary(x, weight, bias):
        return _linear(x, weight, bias)
    if x.dim() == 0 or weight.dim() not in (1, 2):
        raise RuntimeError(
            f"linear: input must be at least 1D and weight 1D or 2D, but got {_size(x)} and {_size(weight)}"
        )
    columns = _as_columns(weight)
    _check_inner_sizes("linear", x, columns)
    shape = (*x.shape[:-1], *weight.shape[:-1])
    if bias is not None:
        _check_bias("linear", bias, shape)
        if weight.dim() == 2 and all(size == 1 for size in bias.shape[:-1]):
            bias = bias.view(bias.shape[-1]) if bias.dim() > 1 else bias
        else:
            bias = bias.expand(shape).reshape(math.prod(x.shape[:-1]), columns.shape[1])
    keep = keeps_input(activation, x, weight, bias)
    copy = None if copy is None else _as_columns(copy)
    out = _gemm(_as_rows(x), columns, bias, copy, 1.0, 1.0, activation, keep, None)[0]
    if x.dim() == weight.dim() == 2:
        return out
    # Backward may read an activation's result, and only a true view would notice a change to it.
    return _reshaped(out, shape) if activation is None else out.view(shape)


def _is_ordinary(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    sizes, shape = x.shape, weight.shape
    if len(shape) != 2 or not sizes or sizes[-1] != shape[1] or not (bias is None or bias.shape == (shape[0],)):
        return False
    return weight.is_contiguous() and (len(sizes) == 2 or x.is_contiguous())


def _size(x: Tensor | Spec) -> str:
    return "x".join([str(size) for size in x.shape]) or "a scalar"


def _check_inner_sizes(function: str, a: Tensor, b: Tensor) -> None:
    if a.shape[-1] != b.shape[-2]:
        raise RuntimeError(f"{function}: mat1 and mat2 shapes cannot be multiplied ({_size(a)} and {_size(b)})")


def _check_bias(function: str, bias: Tensor | Spec, shape: tuple[int, ...]) -> None:
    if not broadcasts_to(bias.shape, shape):
        raise RuntimeError(f"{function}: cannot broadcast a bias of shape {tuple(bias.shape)} to the result's {shape}")


def _reshaped(fresh: Tensor, shape: tuple[int, ...]) -> Tensor:
    """To autograd this is no view, so hooks and in-place changes work as on torch's result."""
    return unsafe_view(fresh, shape)


def _as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _as_columns(weight: Tensor) -> Tensor:
    return weight.t() if weight.dim() == 2 else weight.unsqueeze(1)


def _as_batch(x: Tensor, batch: torch.Size) -> Tensor:
    return x.expand(*batch, *x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:])


def _deliver(function: str, result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if result.requires_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError(
            f"{function}: out= does not support automatic differentiation, but an argument requires grad"
        )
    check_floats(function, result=result, out=out)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def _product(
    a: Tensor, b: Tensor, copy: Tensor | None = None, alpha: float = 1.0, dtype: torch.dtype | None = None
) -> Tensor:
    return _gemm(a, b, None, copy, alpha, 1.0, None, False, dtype)[0]


@planned
def _plan(
    plan: Plan, a: Spec, b: Spec, bias: Spec | None, copy: Spec | None, alpha: float, beta: float,
    activation: str | None, keep: bool, dtype: torch.dtype | None,
) -> Iterator[tuple[Spec, Spec]]:  # fmt: skip
    shape = (*a.shape[:-1], b.shape[-1])
    out, pre = plan.empty(shape, dtype or a.dtype), plan.empty(shape if keep else (0,), dtype or a.dtype)
    yield out, pre
    multiply_checked(
        plan, a, b if copy is None else copy, Epilogue(out, pre if keep else None, bias, activation, alpha, beta)
    )


def multiply_checked(plan: Plan, a: Spec, b: Spec, epilogue: Epilogue) -> None:
    shape = epilogue.out.shape
    # An operator can be called without its wrapper, and a kernel must never read past a tensor.
    if a.dim() not in (2, 3) or b.shape != (*a.shape[:-2], a.shape[-1], shape[-1]) or a.dtype != b.dtype:
        raise RuntimeError(f"gemm: cannot multiply {_size(a)} of {a.dtype} by {_size(b)} of {b.dtype}")
    if epilogue.bias is not None:
        _check_bias("gemm", epilogue.bias, shape[-2:])
    if epilogue.alpha == 0:
        # As in BLAS, the operands are then not read, and their NaNs do not count.
        a, b = a[..., :0], b[..., :0, :]
    multiply(plan, a, b, epilogue)


def _save(ctx: Any, output: tuple[Tensor, Tensor], *args: Any) -> None:
    a, b, bias, copy, ctx.alpha, ctx.beta, ctx.activation, keep, _ = args
    needs_a, needs_b = ctx.needs_input_grad[:2]
    saved = saved_for_activation(ctx.activation, keep, *output)
    recomputes = ctx.activation is not None and saved is None
    ctx.bias_shape, ctx.a_dtype, ctx.b_dtype = None if bias is None else bias.shape, a.dtype, b.dtype
    ctx.b_is_transposed = b.stride(-1) != 1
    # As in torch, a tensor that backward will not read may be freed or changed meanwhile.
    b, copy = (b, copy) if needs_a or recomputes else (None, None)
    ctx.save_for_backward(a if needs_b or recomputes else None, b, bias if recomputes else None, copy, saved)


def _backward(ctx: Any, grad_out: Tensor | None, grad_pre: Tensor | None) -> tuple[Tensor | None, ...]:
    a, b, bias, copy, saved = ctx.saved_tensors
    alpha, beta = ctx.alpha, ctx.beta
    grad = through_activation(
        ctx.activation, grad_out, grad_pre, saved, lambda: _gemm(a, b, bias, copy, alpha, beta, None, False, None)[0]
    )
    grad = grad if grad.dtype == ctx.a_dtype else grad.to(ctx.a_dtype)
    grad_a = grad_b = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_a = _product(grad, b.mT, None if copy is None else copy.mT, alpha)
    if ctx.needs_input_grad[1]:
        # A weight's gradient comes out in the weight's own layout, which saves autograd a copy.
        left, right = (grad.mT, a) if ctx.b_is_transposed else (a.mT, grad)
        grad_b = _product(left, right, None, alpha, ctx.b_dtype)
        grad_b = grad_b.mT if ctx.b_is_transposed else grad_b
    if ctx.needs_input_grad[2]:
        grad_bias = sum_to_shape(grad, ctx.bias_shape)
        grad_bias = grad_bias if beta == 1 else grad_bias * beta
    return grad_a, grad_b, grad_bias


# Gives activation(alpha * a @ b + beta * bias), and with `keep` the activation's input. `copy` is read in place of b.
_gemm = define(
    "gemm(Tensor a, Tensor b, Tensor? bias, Tensor? copy, float alpha, float beta, str? activation, bool keep, "
    "ScalarType? dtype) -> (Tensor, Tensor)",
    run=_plan,
    save=_save,
    backward=_backward,
)


def _rows(plan: Plan, x: Spec) -> Spec:
    return plan.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))


@planned
def _plan_linear(plan: Plan, x: Spec, weight: Spec, bias: Spec | None) -> Iterator[Spec]:
    yield (out := plan.empty((*x.shape[:-1], weight.shape[0]), x.dtype))
    multiply_checked(plan, _rows(plan, x), weight.mT, Epilogue(_rows(plan, out), bias=bias))


@planned
def _plan_linear_backward(
    plan: Plan, grad: Spec, x: Spec | None, weight: Spec | None, has_bias: bool
) -> Iterator[tuple[Spec | None, ...]]:
    """The gradient of the input is made if the weight is given, and that of the weight if the input is."""
    *leading, width = grad.shape
    grad_x = None if weight is None else plan.empty((*leading, weight.shape[1]), grad.dtype)
    grad_weight = None if x is None else plan.empty((width, x.shape[-1]), grad.dtype)
    grad_bias = plan.empty((width,), grad.dtype) if has_bias else None
    yield grad_x, grad_weight, grad_bias
    rows = _rows(plan, grad)
    if weight is not None and grad_x is not None:
        multiply_checked(plan, rows, weight, Epilogue(_rows(plan, grad_x)))
    if x is not None and grad_weight is not None:
        multiply_checked(plan, rows.mT, _rows(plan, x), Epilogue(grad_weight))
    if grad_bias is not None:
        sum_into(plan, grad_bias, rows)


def _save_linear(ctx: Any, output: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    needs_x, needs_weight = ctx.needs_input_grad[:2]
    ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)


def _differentiate_linear(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (x, weight), needs_bias = ctx.saved_tensors, ctx.needs_input_grad[2]
    if not torch.is_grad_enabled():
        return _linear_backward(grad, x, weight, needs_bias)
    # A second derivative may follow, and these have derivatives of their own.
    rows = _as_rows(grad)
    return (
        None if weight is None else _product(rows, weight).view(*grad.shape[:-1], weight.shape[1]),
        None if x is None else _product(rows.mT, _as_rows(x)),
        sum_to_shape(rows, rows.shape[1:]) if needs_bias else None,
    )


_linear = define(
    "linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    run=_plan_linear,
    save=_save_linear,
    backward=_differentiate_linear,
)
_linear_backward = define(
    "linear_backward(Tensor grad, Tensor? x, Tensor? weight, bool has_bias) -> (Tensor, Tensor, Tensor)",
    run=_plan_linear_backward,
)
