"""The two operators behind sparse products. The derivatives of each are made of both, to any order.

Their leading arguments are a pattern's five index tensors, of which the three of its transpose may be None.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewright.common.errors import KernelAssertionError
from tilewright.kernels.sparse import matmul as kernels
from tilewright.ops.library import define
from tilewright.ops.sparse import pattern_indices
from tilewright.ops.sparse.pattern import Pattern

_INDICES = "Tensor crow, Tensor col, Tensor? transposed_crow, Tensor? transposed_col, Tensor? order"
_NO_GRADIENTS = (None,) * 5
_OPERANDS = slice(5, 8)


def index_tensors(pattern: Pattern) -> tuple[Tensor | None, ...]:
    transpose = (None, None, None) if pattern._transpose is None else pattern._transpose
    return (pattern.crow_indices, pattern.col_indices, *transpose)


def _checking_columns(product: Callable[..., Tensor], *arguments: Any) -> Tensor:
    try:
        return product(*arguments)
    except KernelAssertionError:
        raise IndexError("A sparse matrix has a column index that is out of range for its shape") from None


def _multiply(
    crow: Tensor,
    col: Tensor,
    transposed_crow: Any,
    transposed_col: Any,
    order: Tensor | None,
    values: Tensor,
    dense: Tensor,
    addend: Tensor | None,
    height: int,
    transpose: bool,
    by_columns: bool,
    alpha: float,
    beta: float,
) -> Tensor:
    if not transpose:
        order = None
    elif order is not None:
        crow, col = transposed_crow, transposed_col
    else:
        shape = (dense.shape[1], height) if dense.shape[0] == 1 else (*dense.shape[:2], height)
        (crow, col, _), order = pattern_indices.transposed(pattern_indices.Rows(crow, col, shape))
    operands = values, dense, addend if beta else None
    return _checking_columns(kernels.multiply, crow, col, order, *operands, height, by_columns, alpha, beta)


def _fake_multiply(*arguments: Any) -> Any:
    crow, col, *_, values, dense, addend, height, _, by_columns, alpha, beta = arguments
    return kernels.multiply.fake(crow, col, None, values, dense, addend, height, by_columns, alpha, beta)


def _save_multiply(ctx: Any, output: Tensor, *arguments: Any) -> None:
    *indices, values, dense, _, _, transpose, by_columns, alpha, beta = arguments
    needs_values, needs_dense, _ = ctx.needs_input_grad[_OPERANDS]
    ctx.save_for_backward(*indices, values if needs_dense else None, dense if needs_values else None)
    ctx.depth, ctx.dtype, ctx.options = dense.shape[1], values.dtype, (transpose, by_columns, alpha, beta)


def _multiply_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *indices, values, dense = ctx.saved_tensors
    transpose, by_columns, alpha, beta = ctx.options
    needs_values, needs_dense, needs_addend = ctx.needs_input_grad[_OPERANDS]
    grad_values = grad_dense = grad_addend = None
    if needs_values:
        grad_values = sample(*indices, *((dense, grad) if transpose else (grad, dense)), alpha, ctx.dtype)
    if needs_dense:
        grad_dense = multiply(*indices, values, grad, None, ctx.depth, not transpose, by_columns, alpha, 0.0)
    if needs_addend:
        grad_addend = grad if beta == 1 else grad * beta
    return *_NO_GRADIENTS, grad_values, grad_dense, grad_addend


def _sample_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *indices, left, right = ctx.saved_tensors
    needs_left, needs_right, _ = ctx.needs_input_grad[_OPERANDS]
    grad_left = grad_right = None
    if needs_left:
        grad_left = multiply(*indices, grad, right, None, left.shape[1], False, False, ctx.alpha, 0.0)
    if needs_right:
        grad_right = multiply(*indices, grad, left, None, right.shape[1], True, False, ctx.alpha, 0.0)
    return *_NO_GRADIENTS, grad_left, grad_right


def _save_sample(ctx: Any, _: Tensor, *arguments: Any) -> None:
    *tensors, ctx.alpha, _dtype = arguments
    ctx.save_for_backward(*tensors)


# alpha * (sparse @ dense) + beta * addend, or the same with the sparse matrix transposed.
# The result has `height` rows and the dtype of `dense`, and is stored `by_columns` or by rows.
multiply: Any = define(
    f"sparse_multiply({_INDICES}, Tensor values, Tensor dense, Tensor? addend, SymInt height, bool transpose, "
    "bool by_columns, float alpha, float beta) -> Tensor",
    run=_multiply,
    fake=_fake_multiply,
    save=_save_multiply,
    backward=_multiply_backward,
)
# The pattern's entries of alpha * (left @ right.mT).
sample: Any = define(
    f"sparse_sample({_INDICES}, Tensor left, Tensor right, float alpha, ScalarType dtype) -> Tensor",
    run=lambda crow, col, _crow, _col, _order, *rest: _checking_columns(kernels.sample, crow, col, *rest),
    fake=lambda crow, col, _crow, _col, _order, *rest: kernels.sample.fake(crow, col, *rest),
    save=_save_sample,
    backward=_sample_backward,
)
