"""Attention. PyTorch has a flash kernel for ordinary calls on a CPU, and builds the others from products."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.dense.attention import plans
from tilewright.kernels.shared.attention.formulas import Statistics
from tilewright.kernels.shared.attention.plans import Problem
from tilewright.kernels.tiling.sizes import accumulator_dtype
from tilewright.ops.attention import attention_gradients, check_mask, seeded_attention
from tilewright.ops.dropout import new_seed
from tilewright.runtime.executor import planned
from tilewright.runtime.plan import Plan
from tilewright.runtime.spec import Spec, dense_strides
from tilewright.runtime.torch_private import attention_by_products
from tilewright.serving.composites import gradients_by_torch, needs_torchs_graph
from tilewright.serving.registry import HandBack, require, require_floats, require_size, require_valid, serves

_WIDEST = 256


def _as_bias(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor | None:
    """Also checks the operands."""
    require(q.dim() == k.dim() == v.dim() == 4 and len(q) == len(k) == len(v), "not one batch of heads")
    require_size("attention", q.numel() * k.shape[2] if v.numel() else 0)
    require_floats(q, k, v)
    require(q.stride(3) == 1, "features that are not contiguous")
    if mask is None:
        return None
    check_mask("attention", mask, q, (*q.shape[:3], k.shape[2]))
    require_valid(mask.dim() >= 2)
    return mask[(None,) * (4 - mask.dim())]


def _empty_by_tokens(plan: Plan, shape: tuple[int, ...], dtype: torch.dtype) -> Spec:
    """Each token's heads lie side by side."""
    return plan.empty_strided(shape, dense_strides(shape, (*range(3, len(shape)), 1, 2, 0)), dtype)


def _unit(problem: Problem) -> float:
    """What our kernels' largest score is yet to be multiplied by."""
    return 1.0 if problem.is_scaled_first else problem.scale


@serves("_scaled_dot_product_flash_attention_for_cpu")
def flash(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, is_causal: bool = False,
    *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    bias = _as_bias(q, k, v, attn_mask)
    require_valid(not dropout_p and v.shape[3] == q.shape[3] and (bias is None or bias.is_floating_point()))
    return _flash(q, k, v, bias, is_causal, scale)


@planned
def _flash(
    plan: Plan, q: Spec, k: Spec, v: Spec, bias: Spec | None, is_causal: bool, scale: float | None
) -> tuple[Spec, Spec]:
    problem, wide = Problem.checked(q, k, v, bias, scale), accumulator_dtype(q.dtype)
    out, logarithms = plan.empty_like(q), _empty_by_tokens(plan, q.shape[:3], wide)
    require(out.stride(3) == 1, "features that are not contiguous")
    statistics = Statistics(plan.empty(q.shape[:3], wide), plan.empty(q.shape[:3], wide))
    plans.forward_into(plan, out, statistics, problem, is_causal, None)
    plan.glue(_take_logarithms, logarithms, *statistics[:2], _unit(problem))
    return out, logarithms


def _take_logarithms(out: Tensor, largest: Tensor, reciprocal: Tensor, unit: float) -> None:
    """PyTorch keeps the logarithm of each query's sum of weights, and 0 for one that sees no key."""
    torch.sub(largest.mul_(unit), reciprocal.masked_fill_(reciprocal == 0, 1).log_(), out=out)


@serves("_scaled_dot_product_flash_attention_for_cpu_backward")
def flash_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, logarithms: Tensor, dropout_p: float, is_causal: bool,
    *, attn_mask: Tensor | None = None, scale: float | None = None,
) -> tuple[Tensor, ...]:  # fmt: skip
    bias = _as_bias(q, k, v, attn_mask)
    require_floats(q, grad, out)
    require_valid(not dropout_p and grad.shape == out.shape == q.shape and v.shape[3] == q.shape[3])
    require_valid(logarithms.shape == q.shape[:3] and logarithms.dtype == accumulator_dtype(q.dtype))
    return _flash_backward(grad, q, k, v, bias, out, logarithms, is_causal, scale)


@planned
def _flash_backward(
    plan: Plan, grad: Spec, q: Spec, k: Spec, v: Spec, bias: Spec | None, out: Spec, logarithms: Spec,
    is_causal: bool, scale: float | None,
) -> tuple[Spec, Spec, Spec]:  # fmt: skip
    problem = Problem.checked(q, k, v, bias, scale)
    dq, dk, dv = (_empty_by_tokens(plan, x.shape, x.dtype) for x in (q, k, v))
    # With the logarithm for the largest score, the weights need no further factor.
    largest, ones = plan.empty(logarithms.shape, logarithms.dtype), plan.empty(logarithms.shape, logarithms.dtype)
    plan.glue(lambda logarithms, unit, out: torch.div(logarithms, unit, out=out), logarithms, _unit(problem), largest)
    plans.backward_into(plan, (dq, dk, dv, None), grad, (out, largest, plan.fill(ones, 1)), problem, is_causal, None)
    return dq, dk, dv


@serves("scaled_dot_product_attention", composite=True)
def attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, dropout_p: float = 0.0, is_causal: bool = False,
    *, scale: float | None = None, enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    if not (dropout_p or (mask is not None and mask.requires_grad) or q.shape[-1:] != v.shape[-1:]):
        # On to PyTorch's flash operator, which is served in its turn.
        raise HandBack(None)
    bias = _as_bias(q, k, v, mask)
    require(k.shape[1] == v.shape[1] and (enable_gqa or k.shape[1] == q.shape[1]), "not one batch of heads")
    require_valid(
        0 <= dropout_p < 1 and not (is_causal and mask is not None) and torch.backends.cuda.math_sdp_enabled()
    )
    if bias is not None and torch.is_grad_enabled():
        # PyTorch does not keep the mask, so its users may fill it anew.
        bias = bias[tuple(slice(None if stride or bias.requires_grad else 1) for stride in bias.stride())].clone()
    return _Attention.apply(q, k, v, bias, new_seed(q) if dropout_p else None, dropout_p, is_causal, scale)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        out, *statistics = seeded_attention(*arguments, None, None)
        ctx.save_for_backward(out, *statistics, *arguments[:5])
        ctx.options = arguments[5:]
        # PyTorch's result is contiguous, and may be overwritten before backward.
        return out.clone(memory_format=torch.contiguous_format) if any(ctx.needs_input_grad) else out.contiguous()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        out, largest, reciprocal, *tensors = ctx.saved_tensors
        if needs_torchs_graph(grad):
            return gradients_by_torch(ctx, partial(_by_products, tensors[4], *ctx.options), tensors[:4], grad)
        results, for_bias = (out, largest, reciprocal), ctx.needs_input_grad[3]
        return *attention_gradients(grad, *results, for_bias, *tensors, *ctx.options, None, None), *(None,) * 4


def _by_products(
    seed: Tensor | None, p: float, is_causal: bool, scale: float | None, q: Tensor, k: Tensor, v: Tensor, bias: Any
) -> Tensor:
    """PyTorch's composite, which drops the weights that our kernel dropped."""
    if bias is not None and bias.dtype == torch.bool:
        bias = q.new_zeros(bias.shape).masked_fill_(~bias, -torch.inf)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    # Attending to the rows of an identity matrix gives the weights themselves.
    identity = torch.eye(k.shape[2], dtype=v.dtype).expand(*k.shape[:2], -1, -1)
    weights = attention_by_products(q, k, identity, bias, is_causal=is_causal, scale=scale)[0]
    return (weights if seed is None else weights * _gains(seed, p, weights.shape).to(weights.dtype)) @ v


def _gains(seed: Tensor, p: float, shape: torch.Size) -> Tensor:
    """Of each weight: 0 if it was dropped. Our kernel shows them if all scores are equal."""
    (*batch, queries, keys), zero = shape, torch.zeros(())
    q, k = zero.expand(*batch, queries, 1), zero.expand(*batch, keys, 1)
    pieces = (rows.expand(*batch, -1, -1) for rows in torch.eye(keys).split(_WIDEST, 1))
    kept = torch.cat([seeded_attention(q, k, v, None, seed, p, False, None, None, None)[0] != 0 for v in pieces], 3)
    return kept.double() / (1 - p)
