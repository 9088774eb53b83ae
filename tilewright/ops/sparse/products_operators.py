"""The two operators behind sparse products. The derivatives of each are made of both, to any order.

Their leading arguments are a pattern's five index tensors, of which the three of its transpose may be None.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from tilewright.kernels.sparse.matmul import launcher
from tilewright.ops.library import define
from tilewright.ops.sparse import pattern_indices
from tilewright.ops.sparse.pattern import Pattern

_INDICES = "Tensor crow, Tensor col, Tensor? transposed_crow, Tensor? transposed_col, Tensor? order"
_NO_GRADIENTS = (None,) * 5


def index_tensors(pattern: Pattern) -> tuple[Tensor | None, ...]:
    transpose = (None, None, None) if pattern._transpose is None else pattern._transpose
    return (pattern.crow_indices, pattern.col_indices, *transpose)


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
    out = launcher.multiply(crow, col, values, order, dense, height, addend if beta else None, alpha, beta)
    return launcher.by_columns(out) if by_columns else out


def _fake_multiply(*arguments: Any) -> Any:
    dense, _, height, _, by_columns = arguments[6:11]
    matrices, _, width = dense.shape
    return dense.new_empty((matrices, width, height)).mT if by_columns else dense.new_empty((matrices, height, width))


def _save_multiply(ctx: Any, _: Tensor, *arguments: Any) -> None:
    values, dense = arguments[5:7]
    kept = values if ctx.needs_input_grad[6] else None, dense if ctx.needs_input_grad[5] else None
    ctx.save_for_backward(*arguments[:5], *kept)
    ctx.depth, ctx.dtype, ctx.options = dense.shape[1], values.dtype, arguments[9:]


def _multiply_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *indices, values, dense = ctx.saved_tensors
    transpose, by_columns, alpha, beta = ctx.options
    grad_values = grad_dense = grad_addend = None
    if ctx.needs_input_grad[5]:
        grad_values = sample(*indices, *((dense, grad) if transpose else (grad, dense)), alpha, ctx.dtype)
    if ctx.needs_input_grad[6]:
        grad_dense = multiply(*indices, values, grad, None, ctx.depth, not transpose, by_columns, alpha, 0.0)
    if ctx.needs_input_grad[7]:
        grad_addend = grad if beta == 1 else grad * beta
    return *_NO_GRADIENTS, grad_values, grad_dense, grad_addend


def _sample_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    *indices, left, right = ctx.saved_tensors
    grad_left = grad_right = None
    if ctx.needs_input_grad[5]:
        grad_left = multiply(*indices, grad, right, None, left.shape[1], False, False, ctx.alpha, 0.0)
    if ctx.needs_input_grad[6]:
        grad_right = multiply(*indices, grad, left, None, right.shape[1], True, False, ctx.alpha, 0.0)
    return *_NO_GRADIENTS, grad_left, grad_right


def _save_sample(ctx: Any, _: Tensor, *arguments: Any) -> None:
    ctx.save_for_backward(*arguments[:7])
    ctx.alpha = arguments[7]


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
    run=lambda crow, col, *rest: launcher.sample(crow, col, *rest[3:]),
    fake=lambda crow, col, *rest: rest[3].new_empty(col.shape, dtype=rest[-1]),
    save=_save_sample,
    backward=_sample_backward,
)
