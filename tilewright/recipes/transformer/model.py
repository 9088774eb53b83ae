"""A decoder-only transformer over bytes, built from either engine's parts."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.recipes.recipe import library_of
from tilewright.recipes.settings import Engine
from tilewright.recipes.transformer.settings import TransformerSettings

BYTES = 256
_ROTARY_BASE = 10_000.0

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


class ByteTransformer(torch.nn.Module):
    """Pre-norm blocks with rotary positions. A byte sees a window of those before it, and the sequence's first few.

    From one seed, both engines start from the same weights under the same names.
    """

    turns: torch.Tensor

    def __init__(self, settings: TransformerSettings, device: torch.device) -> None:
        super().__init__()
        layers = library_of(settings.engine).nn
        attend = _dense_attention if settings.engine == Engine.TORCH else _sparse_attention
        self.embedding = layers.Embedding(BYTES, settings.dim)
        self.blocks = torch.nn.ModuleList(_Block(layers, settings.dim, settings.heads) for _ in range(settings.layers))
        self.norm = layers.LayerNorm(settings.dim)
        self.head = layers.Linear(settings.dim, BYTES)
        self.attend = attend(settings, device)
        self.register_buffer("turns", _turns(settings.context, settings.dim // settings.heads), persistent=False)
        self.to(device)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The logits of the byte that follows each."""
        x = self.embedding(text)
        for block in self.blocks:
            x = block(x, self.turns, self.attend)
        return self.head(self.norm(x))


class _Block(torch.nn.Module):
    def __init__(self, layers: Any, dim: int, heads: int) -> None:
        super().__init__()
        self.parts = 3, heads, dim // heads
        self.attention_norm, self.mlp_norm = layers.LayerNorm(dim), layers.LayerNorm(dim)
        self.qkv, self.mix = layers.Linear(dim, 3 * dim, bias=False), layers.Linear(dim, dim)
        if layers is torch.nn:
            self.expand = torch.nn.Sequential(torch.nn.Linear(dim, 4 * dim), torch.nn.GELU())
        else:
            self.expand = torch.nn.Sequential(tw.nn.Linear(dim, 4 * dim, activation="gelu"))
        self.contract = layers.Linear(4 * dim, dim)
        self.turned = _turned if layers is torch.nn else tw.ops.rotary_embedding

    def forward(self, x: torch.Tensor, turns: torch.Tensor, attend: Attend) -> torch.Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, self.parts).permute(2, 0, 3, 1, 4).unbind()
        cos, sin = turns.unbind()
        x = x + self.mix(attend(self.turned(q, cos, sin), self.turned(k, cos, sin), v).transpose(1, 2).flatten(2))
        return x + self.contract(self.expand(self.mlp_norm(x)))


def _sparse_attention(settings: TransformerSettings, device: torch.device) -> Attend:
    sparse = tw.ops.sparse
    window = sparse.sliding_window_mask(settings.context, settings.window, causal=True, device=device)
    first = sparse.global_token_mask(settings.context, settings.global_tokens, causal=True, device=device)
    return partial(sparse.attention, mask=window | first)


def _dense_attention(settings: TransformerSettings, device: torch.device) -> Attend:
    key = torch.arange(settings.context, device=device)
    distance = key[:, None] - key
    allowed = (distance >= 0) & ((distance < min(settings.window, settings.context)) | (key < settings.global_tokens))
    return partial(F.scaled_dot_product_attention, attn_mask=allowed)


def _turns(context: int, width: int) -> torch.Tensor:
    """The cosine and sine of the angle by which each position turns each pair of features."""
    angles = torch.arange(context)[:, None] * _ROTARY_BASE ** (-torch.arange(0, width, 2) / width)
    return torch.stack([angles.cos(), angles.sin()])


def _turned(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, first * sin + second * cos], -1).to(x.dtype)
