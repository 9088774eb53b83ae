"""Scaled dot-product attention."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from tilewright.kernels.dense.attention import plans
from tilewright.ops.broadcasting import broadcasts_to
from tilewright.ops.checks import as_float, as_int, autocast, autocast_dtype, check_floats, device_mismatch, is_integer
from tilewright.ops.dropout import checked_probability, new_seed
from tilewright.ops.library import define

_NAME = "scaled_dot_product_attention"


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    window: int | None = None,
    softcap: float | None = None,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, without ever holding the scores.

    With `window`, query `i` sees key `j` only if `abs(i - j) < window`. With `softcap`, a scaled score `s` becomes
    `softcap * tanh(s / softcap)` before `attn_mask` is added.
    """
    q, k, v, mask = query, key, value, attn_mask
    if (dtype := autocast_dtype(q)) is not None:
        q, k, v, mask = autocast(q, dtype), autocast(k, dtype), autocast(v, dtype), autocast_mask(mask, dtype)
    check_floats(_NAME, query=q, key=k, value=v)
    dropout_p = checked_probability(_NAME, dropout_p, RuntimeError)
    options = _checked_options(mask, is_causal, scale, window, softcap)
    batch = _batch_shape(q, k, v, enable_gqa)
    if mask is not None:
        check_mask(_NAME, mask, q, (*batch, q.shape[-2], k.shape[-2]))
        mask = _as_bias(mask, batch)
    key_batch = (*batch[:-1], _key_heads(k, v)) if batch else ()
    q, k, v = _as_heads(q, batch), _as_heads(k, key_batch), _as_heads(v, key_batch)
    out = seeded_attention(q, k, v, mask, new_seed(q) if dropout_p else None, dropout_p, *options)[0]
    return out if len(batch) == 2 else out.reshape(*batch, *out.shape[2:])


def autocast_mask(mask: Any, dtype: torch.dtype | None) -> Any:
    """A float32 bias keeps its range, and gets a gradient that was never rounded."""
    return mask if isinstance(mask, Tensor) and mask.dtype == torch.float32 else autocast(mask, dtype)


def check_mask(function: str, mask: Tensor, q: Tensor, scores: tuple[int, ...]) -> None:
    if not isinstance(mask, Tensor) or mask.layout != torch.strided or mask.is_nested:
        raise TypeError(f"{function}: attn_mask must be a dense tensor")
    if mask.device != q.device:
        raise device_mismatch(function, "the query", q, "attn_mask", mask)
    if mask.dtype not in (torch.bool, torch.float32, q.dtype):
        raise RuntimeError(f"{function}: attn_mask must be bool, float32 or {q.dtype} like the query, not {mask.dtype}")
    if not broadcasts_to(mask.shape, scores):
        raise RuntimeError(f"{function}: attn_mask {tuple(mask.shape)} does not broadcast to the scores {scores}")


def _checked_options(
    mask: Any, is_causal: bool, scale: float | None, window: int | None, softcap: float | None
) -> tuple[bool, float | None, int | None, float | None]:
    if not isinstance(is_causal, bool | torch.SymBool):
        raise TypeError(f"{_NAME}: is_causal must be a bool, not {type(is_causal).__name__}")
    if is_causal and mask is not None:
        raise RuntimeError(f"{_NAME}: Explicit attn_mask should not be set when is_causal=True")
    if window is not None:
        if not is_integer(window):
            raise TypeError(f"{_NAME}: window must be an int, not {type(window).__name__}")
        if (window := as_int(window)) < 1:
            raise ValueError(f"{_NAME}: window must be at least 1, but got {window}")
    if softcap is not None and not 0 < (softcap := as_float(_NAME, "softcap", softcap)) < math.inf:
        raise ValueError(f"{_NAME}: softcap must be positive and finite, or None for no cap, but got {softcap}")
    return bool(is_causal), None if scale is None else as_float(_NAME, "scale", scale), window, softcap


def _batch_shape(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[int, ...]:
    """Of the result, heads included."""
    ranks = q.dim(), k.dim(), v.dim()
    if min(ranks) < 2:
        problem = "query, key and value must each have a length and a width"
    elif enable_gqa and min(ranks) < 3:
        raise IndexError(f"{_NAME}: with enable_gqa=True, query, key and value must each have heads")
    elif q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        problem = "query and key must have the same width, and key and value the same length"
    elif enable_gqa and not all(_divides(x.shape[-3], q.shape[-3]) for x in (k, v)):
        problem = "the number of heads in key and value must divide the number of heads in query"
    else:
        shapes = [(*x.shape[:-3], q.shape[-3]) if enable_gqa else tuple(x.shape[:-2]) for x in (q, k, v)]
        if (batch := _broadcast(shapes)) is not None:
            return batch
        problem = "the batch dimensions must broadcast, and the heads too unless enable_gqa=True"
    raise RuntimeError(
        f"{_NAME}: {problem}, but got query {tuple(q.shape)}, key {tuple(k.shape)} and value {tuple(v.shape)}"
    )


def _divides(part: int, whole: int) -> bool:
    return part == whole or (part > 0 and whole % part == 0)


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...] | None:
    if shapes[0] == shapes[1] == shapes[2]:
        return shapes[0]
    sizes = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            sizes[axis] = shape[axis] if sizes[axis] == 1 else sizes[axis]
    return tuple(sizes) if all(broadcasts_to(shape, sizes) for shape in shapes) else None


def _key_heads(k: Tensor, v: Tensor) -> int:
    """The kernels take as many heads of keys as of values."""
    of_keys, of_values = k.shape[-3] if k.dim() > 2 else 1, v.shape[-3] if v.dim() > 2 else 1
    return of_keys if of_keys == of_values else math.lcm(of_keys, of_values)


def _as_heads(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """As (samples, heads, length, width)."""
    if len(batch) == 2 and x.shape[:-2] == batch:
        return x
    if x.dim() > 2 and x.shape[-3] not in (1, batch[-1]):
        x = x.repeat_interleave(batch[-1] // x.shape[-3], -3)
    return x.expand(*batch, -1, -1).reshape(math.prod(batch[:-1]), batch[-1] if batch else 1, *x.shape[-2:])


def _as_bias(mask: Tensor, batch: tuple[int, ...]) -> Tensor:
    """With four axes. It is copied only if it broadcasts along some of the axes that count samples, and not all."""
    if mask.dim() <= 4 and len(batch) <= 2:
        return mask if mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]
    mask = mask[(None,) * (len(batch) + 2 - mask.dim())]
    if math.prod(mask.shape[:-3]) != 1:
        mask = mask.expand(*batch[:-1], -1, -1, -1)
    return mask.flatten(0, -4)


def _save(ctx: Any, results: tuple[Tensor, Tensor, Tensor], *arguments: Any) -> None:
    ctx.mark_non_differentiable(*results[1:])
    ctx.save_for_backward(*results, *arguments[:5])
    ctx.options = arguments[5:]


def _backward(ctx: Any, grad: Tensor, *_: Any) -> Any:
    out, largest, reciprocal, *tensors = ctx.saved_tensors
    return attention_gradients(grad, out, largest, reciprocal, ctx.needs_input_grad[3], *tensors, *ctx.options)


_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? seed, "
    "float dropout_p, bool is_causal, float? scale, SymInt? window, float? softcap"
)
seeded_attention = define(
    f"attention({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", run=plans.attention, save=_save, backward=_backward
)
attention_gradients = define(
    f"attention_backward(Tensor grad, Tensor out, Tensor largest, Tensor reciprocal, bool for_bias, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor?)",
    run=plans.attention_backward,
)
