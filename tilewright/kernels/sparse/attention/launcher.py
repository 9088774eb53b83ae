"""Launch sparse attention and its gradients."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tilewright.kernels.shared.dot import dot_precision
from tilewright.kernels.shared.sizes import accumulator_dtype, cdiv, index_type, multiples_of_8
from tilewright.kernels.sparse.attention import kernels
from tilewright.kernels.sparse.attention.layout import Sweep
from tilewright.kernels.sparse.attention.tiles import attention_tile
from tilewright.kernels.unplanned import target_of
from tilewright.runtime.launch import launch
from tilewright.runtime.pages import in_huge_pages


class Problem(NamedTuple):
    """`padding` is (batch, keys), and `bias` broadcasts to the scores. Head `h` of sample `b` takes the mask numbered
    `b * mask_strides[0] + h * mask_strides[1]`.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    padding: torch.Tensor | None
    bias: torch.Tensor | None
    scale: float
    mask_strides: list[int]


def empty_results(q: torch.Tensor, v: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    largest, reciprocal = (q.new_empty(q.shape[:3], dtype=accumulator_dtype(q.dtype)) for _ in range(2))
    return in_huge_pages(q.new_empty((*q.shape[:3], v.shape[3]))), largest, reciprocal


def attention(problem: Problem, by_queries: Sweep) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The result, and the two statistics of each row that the backward pass needs."""
    results = empty_results(problem.q, problem.v)
    _launch(kernels.attention_kernel, _prepared(problem), by_queries, None, *results)
    return results


def attention_backward(
    problem: Problem, by_queries: Sweep, by_keys: Sweep, grad: torch.Tensor, *results: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    out, largest, reciprocal = (x.contiguous() for x in results)
    dq, dk, dv = (in_huge_pages(x.new_empty(x.shape)) for x in (problem.q, problem.k, problem.v))
    problem, grad = _prepared(problem), _with_contiguous_rows(grad)
    statistics = largest, reciprocal, torch.empty_like(largest)
    _launch(kernels.attention_query_gradient_kernel, problem, by_queries, grad, *statistics, out, dq)
    _launch(kernels.attention_key_gradient_kernel, problem, by_keys, grad, *statistics, dk, dv)
    return dq, dk, dv


def _with_contiguous_rows(x: torch.Tensor) -> torch.Tensor:
    """Rows are gathered many times, so one copy costs less than reading them an element at a time."""
    return x if x.stride(3) == 1 else x.contiguous()


def _prepared(problem: Problem) -> Problem:
    q, k, v, padding, bias, scale, mask_strides = problem
    shape = (*q.shape[:3], k.shape[2])
    # The kernels scale after they find the largest score unless a bias is added, and that takes a positive scale.
    if scale < torch.finfo(torch.float32).tiny:
        if bias is None:
            bias = q.new_zeros(())
        elif bias.dtype == torch.bool:
            bias = q.new_zeros(bias.shape).masked_fill_(~bias, -torch.inf)
    if bias is not None:
        bias = (bias.view(torch.uint8) if bias.dtype == torch.bool else bias).expand(shape)
    if padding is not None:
        padding = padding.contiguous().view(torch.uint8)
    q, k, v = map(_with_contiguous_rows, (q, k, v))
    return Problem(q, k, v, padding, bias, scale, mask_strides)


def _launch(kernel: Any, problem: Problem, sweep: Sweep, grad: torch.Tensor | None, *others: torch.Tensor) -> None:
    q, k, v, padding, bias, scale, mask_strides = problem
    owner = k if kernel is kernels.attention_key_gradient_kernel else q
    target, widths = target_of(q), (q.shape[3], v.shape[3])
    tile = attention_tile(target, sweep.owners, *widths, q.dtype, grad is not None)
    strides = [x.stride()[:3] for x in (q, k, v, grad) if x is not None]
    launch(
        kernel,
        (owner.shape[0] * owner.shape[1] * cdiv(owner.shape[2], tile.m),),
        *(q, k, v, *strides[:3], widths, q.shape[1], q.shape[1] // max(k.shape[1], 1), q.shape[2], k.shape[2], scale),
        *(padding, bias, None if bias is None else bias.stride()),
        *(stride * 3 * sweep.bounds.shape[1] for stride in mask_strides),
        *(sweep.bounds, (sweep.visited, sweep.low, sweep.high)),
        *(() if grad is None else (grad, strides[3])),
        *others,
        SCALED=bias is not None and bias.is_floating_point(),
        MULTIPLES_OF_8=multiples_of_8(target, *widths, *(stride for each in strides for stride in each)),
        PRECISION=dot_precision(target, q.dtype, "matmul"),
        INDEX=index_type(q, k, v, grad, bias, sweep.bounds, *others),
        OWNERS=sweep.owners,
        **tile.options(target, q.dtype),
    )
