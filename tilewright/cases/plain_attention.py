"""Attention written out in PyTorch, for the options that its function lacks."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.cases.dropout_masks import attention_mask


def plain_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, seed: Tensor | None = None, *,
    dropout_p: float = 0.0, is_causal: bool = False, window: int | None = None, softcap: float | None = None,
) -> Tensor:  # fmt: skip
    """Like PyTorch's fused kernels, it keeps the scores wide and rounds the weights. Heads may be grouped."""
    dtype, wide = q.dtype, torch.promote_types(q.dtype, torch.float32)
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.to(wide) @ k.to(wide).mT * q.shape[3] ** -0.5
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    distance = torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)
    allowed = (distance >= 0 if is_causal else distance == distance) & (distance.abs() < (window or torch.inf))
    if attn_mask is not None and attn_mask.is_floating_point():
        scores, allowed = scores + attn_mask, allowed & (attn_mask != -torch.inf)
    elif attn_mask is not None:
        allowed = allowed & attn_mask
    has_keys = allowed.any(-1, keepdim=True)
    weights = scores.masked_fill(~allowed, -torch.inf).masked_fill(~has_keys, 0).softmax(-1) * has_keys
    if seed is not None:
        weights = weights * attention_mask(weights.shape, seed, dropout_p) / (1 - dropout_p)
    return weights.to(dtype) @ v
