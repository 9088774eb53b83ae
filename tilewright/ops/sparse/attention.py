"""Attention over the pairs of queries and keys that a sparse mask holds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.shared.attention.plans import Problem
from tilewright.kernels.sparse import attention as plans
from tilewright.kernels.sparse.attention_layout import sweeps_of
from tilewright.ops.attention import autocast_mask, check_mask
from tilewright.ops.broadcasting import broadcasts_to
from tilewright.ops.checks import autocast, autocast_dtype, check_floats
from tilewright.ops.dropout import checked_probability, new_seed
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
    dropout_p: float = 0.0,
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
        attn_mask = autocast_mask(attn_mask, dtype)
        check_mask("attention", attn_mask, q, (*q.shape[:3], k.shape[2]))

    masks, count, strides = _read_masks(mask, q, k)
    is_traced = torch.compiler.is_compiling() and all(isinstance(each, Pattern) for each in masks)
    layout = held_layout(masks) if is_traced else _layout_of(masks, count)
    described = (indices_of(masks), False) if layout is None else (layout, True)
    scale = None if scale is None else float(scale)
    arguments = q, k, v, key_padding_mask, attn_mask, *described, count, strides, scale
    if dropout_p := checked_probability("attention", dropout_p, RuntimeError):
        return _attention_with_dropout(*arguments, new_seed(q), dropout_p)[0]
    return _attention(*arguments)[0]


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


def _check_padding(padding: Tensor, k: Tensor) -> None:
    if not isinstance(padding, Tensor) or padding.layout != torch.strided:
        raise TypeError("attention: key_padding_mask must be a dense tensor")
    if padding.device != k.device:
        raise RuntimeError(f"attention: q is on {k.device}, but key_padding_mask is on {padding.device}")
    if padding.dtype != torch.bool:
        raise RuntimeError(f"attention: key_padding_mask must be bool, and True at padding, not {padding.dtype}")
    if tuple(padding.shape) != (k.shape[0], k.shape[2]):
        raise RuntimeError(
            f"attention: key_padding_mask must be (batch, keys) = {k.shape[0], k.shape[2]}, not {tuple(padding.shape)}"
        )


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
    seed: Tensor | None = None, dropout_p: float = 0.0,
) -> tuple[Problem, plans.Masks]:  # fmt: skip
    layout = mask if is_layout else layout_of_indices(mask, count, q.shape[2], k.shape[2])
    problem = Problem.checked(q, k, v, _with_four_axes(bias), scale, None, seed, dropout_p)
    return problem, plans.Masks(*sweeps_of(layout), strides[0], strides[1], padding)


def _with_four_axes(bias: Tensor | None) -> Tensor | None:
    return None if bias is None else bias[(None,) * (4 - bias.dim())]


def _run_backward(grad: Tensor, out: Tensor, largest: Tensor, reciprocal: Tensor, for_bias: bool, *rest: Any) -> Any:
    return plans.attention_backward(*_read_arguments(*rest), for_bias, grad, (out, largest, reciprocal))


def _fake_backward(*arguments: Any) -> Any:
    for_bias, q, k, v, _, bias = arguments[4:10]
    return plans.attention_backward.fake(Problem(q, k, v, _with_four_axes(bias), 1.0), None, for_bias, None, None)


def _save(ctx: Any, results: tuple[Tensor, Tensor, Tensor], *arguments: Any) -> None:
    ctx.mark_non_differentiable(*results[1:])
    q, k, v, padding, bias, mask, is_layout, count, strides, scale, *dropout = arguments
    seed, ctx.dropout_p = dropout or (None, 0.0)
    ctx.save_for_backward(*results, seed, q, k, v, padding, bias, *mask)
    ctx.options = is_layout, count, strides, scale


def _backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
    out, largest, reciprocal, seed, q, k, v, padding, bias, *mask = ctx.saved_tensors
    arguments = q, k, v, padding, bias, mask, *ctx.options, seed, ctx.dropout_p
    *grads, dbias = _attention_backward(grad, out, largest, reciprocal, ctx.needs_input_grad[4], *arguments)
    return *grads, None, None if dbias is None else dbias.view(bias.shape)


def _define_forward(name: str, arguments: str) -> Any:
    return define(
        f"{name}({arguments}) -> (Tensor, Tensor, Tensor)",
        run=lambda *arguments: plans.attention(*_read_arguments(*arguments)),
        fake=lambda q, k, v, *_: plans.attention.fake(Problem(q, k, v, None, 1.0), None),
        save=_save,
        backward=_backward,
        reads_back=True,
    )


# `mask` is a layout, or else the CSR indices of patterns.
_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? padding, Tensor? bias, "
    "Tensor[] mask, bool is_layout, SymInt count, SymInt[] strides, float? scale"
)
_WITH_DROPOUT = f"{_ARGUMENTS}, Tensor? seed, float dropout_p"
_attention = _define_forward("sparse_attention", _ARGUMENTS)
_attention_with_dropout = _define_forward("sparse_attention_with_dropout", _WITH_DROPOUT)
_attention_backward = define(
    "sparse_attention_backward(Tensor grad, Tensor out, Tensor largest, Tensor reciprocal, bool for_bias, "
    f"{_WITH_DROPOUT}) -> (Tensor, Tensor, Tensor, Tensor?)",
    run=_run_backward,
    fake=_fake_backward,
    reads_back=True,
)
