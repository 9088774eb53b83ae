"""The cross entropy of a linear layer, a chunk of rows at a time.

A sweep makes each chunk's logits, takes their loss, and can add their share to the gradients before it moves on. If
the loss is one number, those sums lack only a factor, so the forward pass makes them and no product is repeated.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.kernels.dense.cross_entropy import kernels, launcher
from tilewright.kernels.shared.activations import NO_ACTIVATION
from tilewright.kernels.shared.epilogue import Epilogue
from tilewright.kernels.shared.sizes import accumulator_dtype, cdiv
from tilewright.kernels.unplanned import gemm, map_into, sum_into
from tilewright.runtime.pages import in_huge_pages

# Scaled gradients of the logits stay below 2 to this power, which leaves float16 a little room.
_FLOAT16_EXPONENT = 14
_SMALLEST_BOUND = 2.0**-64

Gradients = tuple[Tensor | None, ...]


class Problem(NamedTuple):
    """`x` is (rows, features), `matrix` is (classes, ..., features) in the same dtype, and `dtype` is the loss's."""

    x: Tensor
    matrix: Tensor
    bias: Tensor | None
    target: Tensor
    class_weights: Tensor | None
    reduction: str
    ignore_index: int
    smoothing: float
    dtype: torch.dtype
    chunk_rows: int


class _Chunk(NamedTuple):
    rows: slice
    logits: Tensor
    loss: Tensor
    stats: Tensor


def empty_loss(x: Tensor, matrix: Tensor, reduction: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The loss, and what the sums must be divided by."""
    shape = (x.shape[0], *matrix.shape[1:-1]) if reduction == "none" else ()
    return x.new_empty(shape, dtype=dtype), x.new_empty((), dtype=accumulator_dtype(dtype))


def empty_sums(x: Tensor, matrix: Tensor, wanted: Sequence[bool]) -> Gradients:
    """For the gradients of the input, the matrix and the bias."""
    shapes, dtype = (x.shape, matrix.shape, matrix.shape[:-1]), accumulator_dtype(x.dtype)
    pairs = zip(shapes, wanted, strict=True)
    return tuple(in_huge_pages(x.new_empty(shape, dtype=dtype)) if want else None for shape, want in pairs)


def sweep(
    problem: Problem, sums: Gradients, grad: Tensor | None = None, of_target: Gradients = (None, None)
) -> tuple[Tensor, Tensor]:
    """Give what `empty_loss` describes, and fill `sums`. These include `grad` only if it has a value for each row.

    `of_target` gets the finished gradients of the probabilities and of the class weights, for which `grad` is needed.
    """
    loss, divisor = empty_loss(problem.x, problem.matrix, problem.reduction, problem.dtype)
    per_row = problem.reduction == "none"
    partials = divisor.new_empty((2, 0 if per_row else cdiv(len(problem.x), problem.chunk_rows)))
    scale = torch.ones_like(divisor)
    if has_sums := any(each is not None for each in sums):
        scale = _float16_scale(problem, grad if per_row else None) if problem.x.dtype == torch.float16 else scale
    upstream = grad.to(scale.dtype) * scale if per_row and grad is not None else scale
    for total in (*sums[1:], of_target[1]):
        if total is not None:
            total.zero_()

    for number, chunk in enumerate(_chunks(problem)):
        if per_row:
            loss[chunk.rows] = chunk.loss
        else:
            partials[0, number], partials[1, number] = chunk.loss, chunk.stats[-1]
        if grad is not None and any(each is not None for each in of_target):
            _add_target_gradients(problem, chunk, grad, *of_target)
        if has_sums:
            _add_layer_gradients(problem, chunk, upstream, *sums)

    if not per_row:
        launcher.total_into(loss, divisor, partials, problem.reduction)
    return loss, divisor.mul_(scale) if problem.reduction == "mean" else divisor.copy_(scale)


def rescale_into(out: Tensor, total: Tensor, factor: Tensor) -> None:
    """Finish a gradient from its sum. This is the only time that it is rounded to 16 bits."""
    if out.numel():
        map_into((out,), kernels.rescaled, (total, factor), NO_ACTIVATION)


def _chunks(problem: Problem) -> Iterator[_Chunk]:
    """Each chunk's logits, never rounded to 16 bits, take the place of the last one's."""
    x, columns = problem.x, problem.matrix.flatten(0, -2).t()
    bias = None if problem.bias is None else problem.bias.flatten()
    shape = min(problem.chunk_rows, len(x)), columns.shape[1]
    space = in_huge_pages(x.new_empty(shape, dtype=accumulator_dtype(x.dtype)))
    for start in range(0, len(x), problem.chunk_rows):
        rows, flat = slice(start, start + problem.chunk_rows), space[: len(x) - start]
        gemm(x[rows], columns, Epilogue(flat, bias=bias))
        logits = flat.view(len(flat), *problem.matrix.shape[:-1])
        target, dtype = problem.target[rows], accumulator_dtype(problem.dtype)
        found = launcher.cross_entropy(logits, target, problem.class_weights, *_chunk_options(problem), dtype)
        yield _Chunk(rows, logits, *found)


def _chunk_options(problem: Problem) -> tuple[str, int, float]:
    """No chunk knows the denominator of a mean."""
    return "none" if problem.reduction == "none" else "sum", problem.ignore_index, problem.smoothing


def _differentiate(problem: Problem, chunk: _Chunk, grad: Tensor, outputs: Gradients) -> None:
    grad = grad[chunk.rows] if problem.reduction == "none" else grad
    tensors = chunk.logits, problem.target[chunk.rows], problem.class_weights, chunk.stats
    launcher.gradients_into(outputs, grad, *tensors, *_chunk_options(problem))


def _add_layer_gradients(
    problem: Problem, chunk: _Chunk, grad: Tensor, dx: Tensor | None, dmatrix: Tensor | None, dbias: Tensor | None
) -> None:
    x = problem.x[chunk.rows]
    dlogits = chunk.logits
    if dlogits.dtype != x.dtype:
        dlogits = in_huge_pages(torch.empty_like(dlogits, dtype=x.dtype))
    _differentiate(problem, chunk, grad, (dlogits, None, None))
    if dx is not None:
        gemm(dlogits.flatten(1), problem.matrix.flatten(0, -2), Epilogue(dx[chunk.rows]))
    if dmatrix is not None:
        total = dmatrix.flatten(0, -2)
        gemm(dlogits.flatten(1).t(), x, Epilogue(total, bias=total))
    if dbias is not None:
        _add_sum(dbias, dlogits)


def _add_target_gradients(
    problem: Problem, chunk: _Chunk, grad: Tensor, dtarget: Tensor | None, dweights: Tensor | None
) -> None:
    if problem.reduction == "mean":
        grad = grad.to(chunk.stats.dtype) / (len(problem.x) * math.prod(chunk.logits.shape[2:]))
    terms = None if dweights is None else torch.empty_like(chunk.logits, dtype=dweights.dtype)
    _differentiate(problem, chunk, grad, (None, None if dtarget is None else dtarget[chunk.rows], terms))
    if dweights is not None and terms is not None:
        _add_sum(dweights.view(len(dweights), *[1] * (terms.dim() - 2)), terms)


def _add_sum(total: Tensor, terms: Tensor) -> None:
    share = torch.empty_like(total)
    sum_into(share, terms)
    total += share


def _float16_scale(problem: Problem, row_grads: Tensor | None) -> Tensor:
    """A power of two that lifts the logits' gradients to the top of float16's range.

    The caller's loss scale cannot do that, as it arrives only in backward. One of 50,000 equal shares is subnormal.
    """
    factors = [row_grads, problem.class_weights]
    if problem.target.is_floating_point():
        # Nothing makes a row of probabilities add up to 1. Smoothing adds at most that.
        factors.append(torch.linalg.vector_norm(problem.target, 1, dim=1).clamp(min=1))
    bound = problem.x.new_ones((), dtype=accumulator_dtype(problem.dtype))
    for factor in factors:
        if factor is not None and factor.numel():
            bound *= factor.abs().max()
    exponent = _FLOAT16_EXPONENT - bound.clamp(min=_SMALLEST_BOUND).frexp().exponent
    return exponent.to(bound.dtype).exp2()
