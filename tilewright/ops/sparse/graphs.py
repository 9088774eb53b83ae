"""Message passing. Entry (i, j) of a sparse matrix is an edge along which node `i` hears from node `j`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.sparse import maxima
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.checks import autocast, autocast_dtype, check_beside, check_floats
from tilewright.ops.library import define
from tilewright.ops.sparse import pattern_indices
from tilewright.ops.sparse.formats import Sparse, pattern_of, take_apart
from tilewright.ops.sparse.pattern import Pattern
from tilewright.ops.sparse.products_operators import index_tensors, multiply, sample

_REDUCTIONS = ("sum", "mean", "max")


def aggregate(graph: Sparse | Pattern, x: Tensor, reduce: str = "sum") -> Tensor:
    """For each row `i`, the sum, the mean or the maximum of `graph[i, j] * x[j]` over its entries, or 0 if it has none.

    `x` is (columns, ...). A bare pattern has ones. Values of (entries, heads) need an `x` of (columns, heads, ...).
    """
    if reduce not in _REDUCTIONS:
        raise ValueError(f"aggregate: reduce must be one of {', '.join(_REDUCTIONS)}, not {reduce!r}")
    pattern, values = (graph, None) if isinstance(graph, Pattern) else take_apart("aggregate", "graph", graph, True)
    x = autocast(x, autocast_dtype(x))
    _check_nodes("aggregate", pattern, "x", x, 1)
    if values is not None:
        check_beside("aggregate", "graph", values, "x", x)
        if values.dtype not in (x.dtype, accumulator_dtype(x.dtype)):
            raise RuntimeError(f"aggregate: x is {x.dtype}, so the graph's values cannot be {values.dtype}")
    if reduce != "max":
        values = _weights(pattern, values, x, reduce)
    shape = pattern.shape[0], *x.shape[1:]
    if values is None or values.dim() == 1:
        return _reduced(pattern, values, x.reshape(x.shape[0], x.shape[1:].numel()), reduce).view(shape)
    if x.dim() < 2 or x.shape[1] != values.shape[1] or not x.shape[1]:
        raise RuntimeError(f"aggregate: values of {tuple(values.shape)} need as many heads in x, not {tuple(x.shape)}")
    heads = zip(values.unbind(1), x.reshape(*x.shape[:2], x.shape[2:].numel()).unbind(1), strict=True)
    return torch.stack([_reduced(pattern, *head, reduce) for head in heads], 1).view(shape)


def edge_dot(graph: Sparse | Pattern, a: Tensor, b: Tensor) -> Tensor:
    """For each entry (i, j), in row-major order, the dot product of `a[i]` and `b[j]`. The graph's values do not count.

    Operands of (nodes, width) give (entries,), and those of (nodes, heads, width) give (entries, heads).
    """
    pattern, dtype = pattern_of("edge_dot", "graph", graph), autocast_dtype(a)
    a, b = autocast(a, dtype), autocast(b, dtype)
    check_floats("edge_dot", a=a, b=b)
    _check_nodes("edge_dot", pattern, "a", a, 0)
    _check_nodes("edge_dot", pattern, "b", b, 1)
    if a.dim() not in (2, 3) or a.shape[1:] != b.shape[1:] or (a.dim() == 3 and not a.shape[1]):
        shapes = tuple(a.shape), tuple(b.shape)
        raise RuntimeError(f"edge_dot: a and b must both be (nodes, width) or (nodes, heads, width), not {shapes}")
    heads = [(a, b)] if a.dim() == 2 else zip(a.unbind(1), b.unbind(1), strict=True)
    scores = [sample(*index_tensors(pattern), left[None], right[None], 1.0, a.dtype) for left, right in heads]
    return scores[0] if a.dim() == 2 else torch.stack(scores).T


def _check_nodes(function: str, pattern: Pattern, name: str, x: Tensor, axis: int) -> None:
    check_floats(function, **{name: x})
    if len(pattern.shape) != 2 or not x.dim() or x.shape[0] != pattern.shape[axis]:
        raise RuntimeError(
            f"{function}: the graph must be a matrix, and {name} needs a row for each of its "
            f"{('rows', 'columns')[axis]}, but their shapes are {pattern.shape} and {tuple(x.shape)}"
        )
    if pattern.device != x.device:
        raise RuntimeError(f"{function}: the graph is on {pattern.device} and {name} is on {x.device}")


def _weights(pattern: Pattern, values: Tensor | None, x: Tensor, reduce: str) -> Tensor:
    """A mean is a sum with smaller weights. They stay wide, so that the result is rounded once."""
    wide = accumulator_dtype(x.dtype)
    if reduce == "sum":
        return x.new_ones(pattern.nnz, dtype=wide) if values is None else values
    counts = pattern.crow_indices.diff()
    shares = counts.to(wide).reciprocal().repeat_interleave(counts, output_size=pattern.nnz)
    return shares if values is None else values * (shares if values.dim() == 1 else shares[:, None])


def _reduced(pattern: Pattern, values: Tensor | None, x: Tensor, reduce: str) -> Tensor:
    if reduce == "max":
        return _maxima(*index_tensors(pattern), values, x)[0]
    return multiply(*index_tensors(pattern), values, x[None], None, pattern.shape[0], False, False, 1.0, 0.0)[0]


def _save(ctx: Any, results: tuple[Tensor, Tensor], *arguments: Tensor | None) -> None:
    ctx.save_for_backward(results[1], *arguments)


def _backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
    return *(None,) * 5, *_maxima_backward(grad, *ctx.saved_tensors, ctx.needs_input_grad[5])


def _run_backward(grad: Tensor, winners: Tensor, crow: Tensor, col: Tensor, *rest: Any) -> Any:
    *transpose, values, x, for_values = rest
    if transpose[0] is None:
        flipped, order = pattern_indices.transposed(pattern_indices.Rows(crow, col, (len(grad), len(x))))
        transpose = [flipped.crow, flipped.col, order]
    return maxima.row_maxima_backward(grad, winners, *transpose, values, x, for_values)


_OPERANDS = (
    "Tensor crow, Tensor col, Tensor? transposed_crow, Tensor? transposed_col, Tensor? order, Tensor? values, Tensor x"
)
_maxima = define(
    f"sparse_maxima({_OPERANDS}) -> (Tensor, Tensor)",
    run=lambda crow, col, *rest: maxima.row_maxima(crow, col, *rest[3:]),
    fake=lambda crow, col, *rest: maxima.row_maxima.fake(crow, col, *rest[3:]),
    save=_save,
    backward=_backward,
)
_maxima_backward = define(
    f"sparse_maxima_backward(Tensor grad, Tensor winners, {_OPERANDS}, bool for_values) -> (Tensor?, Tensor)",
    run=_run_backward,
    fake=lambda grad, winners, crow, col, *rest: maxima.row_maxima_backward.fake(grad, winners, *rest),
)
