"""Attention over the pairs of queries and keys that a sparse mask holds."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.sparse.attention import plans
from tilewright.kernels.sparse.attention.layout import Sweep, sweeps_of
from tilewright.ops.broadcasting import broadcasts_to
from tilewright.ops.checks import autocast, autocast_dtype, check_floats
from tilewright.ops.library import between_graphs, define
from tilewright.ops.sparse.attention_layouts import held_layout, indices_of, layout_of, layout_of_indices
from tilewright.ops.sparse.formats import is_pair
from tilewright.ops.sparse.pattern import Pattern

_layout_of = between_graphs(layout_of)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | Pattern | Sequence[Tensor | Pattern],
    *,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` on (batch, heads, length, width), where a query sees only its row of `mask`.

    `mask` is a CSR or COO tensor or a `Pattern`, of shape (queries, keys), or a list of one for each head, or a batch
    of them. Only where its entries lie counts, so (pattern, values) stands for the pattern. `key_padding_mask` is
    (batch, keys), and True at padding. `attn_mask` is True where a pair takes part, or is added to the scores. A query
    that sees no key gives zeros.
    """
    dtype = autocast_dtype(q)
    q, k, v = autocast(q, dtype), autocast(k, dtype), autocast(v, dtype)
    _check_operands(q, k, v, enable_gqa)
    if key_padding_mask is not None:
        _check_padding(key_padding_mask, k)
    if attn_mask is not None:
        # Under autocast, a float32 bias keeps its range.
        if isinstance(attn_mask, Tensor) and attn_mask.dtype != torch.float32:
            attn_mask = autocast(attn_mask, dtype)
        _check_attn_mask(attn_mask, q, k)

    masks, count, strides = _read_masks(mask, q, k)
    is_traced = torch.compiler.is_compiling() and all(isinstance(each, Pattern) for each in masks)
    layout = held_layout(masks) if is_traced else _layout_of(masks, count)
    described = (indices_of(masks), False) if layout is None else (layout, True)
    scale = None if scale is None else float(scale)
    return _attention(q, k, v, key_padding_mask, attn_mask, *described, count, strides, scale)[0]


def _check_operands(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> None:
    check_floats("attention", q=q, k=k, v=v)
    if q.dim() != 4 or k.dim() != 4 or v.dim() != 4:
        problem = "q, k and v must be (batch, heads, length, width)"
    elif k.shape[:3] != v.shape[:3]:
        problem = "k and v must have the same batch, heads and length"
    elif q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        problem = "q and k must have the same batch and width"
    elif q.shape[1] == k.shape[1]:
        return
    elif not enable_gqa:
        problem = "q and k must have as many heads unless enable_gqa=True"
    elif k.shape[1] == 0 or q.shape[1] == 0 or q.shape[1] % k.shape[1] != 0:
        problem = "the heads of q must be a multiple of those of k"
    else:
        return
    raise RuntimeError(f"attention: {problem}, but got q {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}")


def _check_dense(name: str, tensor: Tensor, device: torch.device) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
        raise TypeError(f"attention: {name} must be a dense tensor")
    if tensor.device != device:
        raise RuntimeError(f"attention: q is on {device}, but {name} is on {tensor.device}")


def _check_padding(padding: Tensor, k: Tensor) -> None:
    _check_dense("key_padding_mask", padding, k.device)
    if padding.dtype != torch.bool:
        raise RuntimeError(f"attention: key_padding_mask must be bool, and True at padding, not {padding.dtype}")
    if tuple(padding.shape) != (k.shape[0], k.shape[2]):
        raise RuntimeError(
            f"attention: key_padding_mask must be (batch, keys) = {k.shape[0], k.shape[2]}, not {tuple(padding.shape)}"
        )


def _check_attn_mask(attn_mask: Tensor, q: Tensor, k: Tensor) -> None:
    _check_dense("attn_mask", attn_mask, q.device)
    if attn_mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise RuntimeError(f"attention: attn_mask must be bool, float32 or {q.dtype} like q, not {attn_mask.dtype}")
    scores = (*q.shape[:3], k.shape[2])
    if not broadcasts_to(attn_mask.shape, scores):
        raise RuntimeError(f"attention: attn_mask {tuple(attn_mask.shape)} does not broadcast to the scores {scores}")
    if attn_mask.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("attention: attn_mask gets no gradient, which would be dense. Detach it")


def _read_masks(mask: Any, q: Tensor, k: Tensor) -> tuple[list[Any], int, list[int]]:
    """The masks, how many matrices they hold, and the matrices from one sample, and from one head, to the next."""
    batch, heads, sides = q.shape[0], q.shape[1], (q.shape[2], k.shape[2])
    if is_pair(mask) and isinstance(mask[1], Tensor) and mask[1].layout == torch.strided:
        mask = mask[0]
    is_list = isinstance(mask, list | tuple)
    masks = list(mask) if is_list else [mask]
    for each in masks:
        if not isinstance(each, Pattern | Tensor):
            raise TypeError(f"attention: mask must be a sparse tensor, a Pattern or a list, not {type(each).__name__}")
        if isinstance(each, Tensor) and each.layout not in (torch.sparse_csr, torch.sparse_coo):
            raise TypeError(f"attention: mask must be CSR or COO, not {each.layout}. Use mask.to_sparse_csr()")
        if tuple(each.shape if is_list else each.shape[-2:]) != sides:
            raise RuntimeError(f"attention: mask must be (queries, keys) = {sides}, not {tuple(each.shape)}")
        if each.device != q.device:
            raise RuntimeError(f"attention: q is on {q.device}, but mask is on {each.device}")
    if is_list:
        if not masks or len(masks) != heads:
            raise RuntimeError(f"attention: a list needs a mask for each of {heads} heads, but has {len(masks)}")
        return (masks[:1], 1, [0, 0]) if all(each is masks[0] for each in masks) else (masks, heads, [0, 1])
    leading = tuple(mask.shape[:-2])
    if leading == (batch * heads,):
        leading = (batch, heads)
    if not broadcasts_to(leading, (batch, heads)):
        raise RuntimeError(
            f"attention: a batch of masks {leading} must broadcast to (batch, heads) = {batch, heads}, "
            "or have one for each head of each sample"
        )
    samples, per_sample = (1, 1, *leading)[-2:]
    return masks, samples * per_sample, [0 if samples == 1 else per_sample, 0 if per_sample == 1 else 1]


def _read_arguments(
    q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None, bias: Tensor | None,
    mask: list[Tensor], is_layout: bool, count: int, strides: list[int], scale: float | None,
) -> tuple[plans.Problem, Sweep, Sweep]:  # fmt: skip
    layout = mask if is_layout else layout_of_indices(mask, count, q.shape[2], k.shape[2])
    scale = 1 / math.sqrt(max(q.shape[3], 1)) if scale is None else scale
    # The kernels scale after they find the largest score unless a bias is added, and that takes a positive scale.
    if scale < torch.finfo(torch.float32).tiny:
        if bias is None:
            bias = q.new_zeros(())
        elif bias.dtype == torch.bool:
            bias = q.new_zeros(bias.shape).masked_fill_(~bias, -torch.inf)
    padding, bias = (x.view(torch.uint8) if x is not None and x.dtype == torch.bool else x for x in (padding, bias))
    return plans.Problem(q, k, v, padding, bias, scale, *strides), *sweeps_of(layout)


def _run_backward(grad: Tensor, out: Tensor, largest: Tensor, reciprocal: Tensor, *arguments: Any) -> Any:
    return plans.attention_backward(*_read_arguments(*arguments), grad, out, largest, reciprocal)


def _save(ctx: Any, results: tuple[Tensor, Tensor, Tensor], *arguments: Any) -> None:
    ctx.mark_non_differentiable(*results[1:])
    *tensors, mask, is_layout, count, strides, scale = arguments
    ctx.save_for_backward(*results, *tensors, *mask)
    ctx.options = is_layout, count, strides, scale


def _backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
    out, largest, reciprocal, q, k, v, padding, bias, *mask = ctx.saved_tensors
    return _attention_backward(grad, out, largest, reciprocal, q, k, v, padding, bias, mask, *ctx.options)


# `mask` is a layout, or else the CSR indices of patterns.
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? padding, Tensor? bias, "
    "Tensor[] mask, bool is_layout, SymInt count, SymInt[] strides, float? scale"
)
_attention = define(
    f"sparse_attention({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    run=lambda *arguments: plans.attention(*_read_arguments(*arguments)[:2]),
    fake=lambda q, k, v, *_: plans.attention.fake(plans.Problem(q, k, v, None, None, 1.0, 0, 0), None),
    save=_save,
    backward=_backward,
    reads_back=True,
)
_attention_backward = define(
    f"sparse_attention_backward(Tensor grad, Tensor out, Tensor largest, Tensor reciprocal, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor)",
    run=_run_backward,
    fake=lambda grad, out, largest, reciprocal, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)),
    reads_back=True,
)
