"""Sparse attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.ops.sparse import Pattern, attention, global_token_mask, sliding_window_mask
from tilewright.verify.case import BFLOAT16, Case, Maker, Size

_ALIGNED: dict[str, Any] = {"size": Size.ALIGNED, "dtypes": BFLOAT16, "needs_tensor_cores": True}


def _window(make: Maker, queries: int, keys: int) -> Pattern:
    return sliding_window_mask(queries, 100, key_length=keys, device=make.device)


def _scattered(make: Maker, queries: int, keys: int) -> Pattern:
    """About two keys for each query, and a global token."""
    return global_token_mask(queries, 1, key_length=keys, device=make.device) | Pattern.from_dense(
        make.randint(keys // 2, queries, keys) == 0
    )


def _ours(q: Any, k: Any, v: Any, mask: Pattern, padding: Any = None, bias: Any = None) -> torch.Tensor:
    bias = None if bias is None else bias.to(q.dtype)
    return attention(q, k, v, mask, key_padding_mask=padding, attn_mask=bias, enable_gqa=True)


def _theirs(q: Any, k: Any, v: Any, mask: Pattern, padding: Any = None, bias: Any = None) -> torch.Tensor:
    allowed = mask.to_sparse(q.new_ones(mask.nnz, dtype=torch.float32)).to_dense() != 0
    if padding is not None:
        allowed = torch.where(allowed & ~padding[:, None, None], bias.to(q.dtype), -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, allowed, enable_gqa=True)


def _case(
    name: str,
    mask: Callable[[Maker, int, int], Pattern],
    lengths: tuple[int, int],
    widths: tuple[int, int],
    *,
    padded_and_biased: bool = False,
    **options: Any,
) -> Case:
    """Two query heads share a key head. The bias is made of integers, since it gets no gradient."""
    (queries, keys), (key_width, value_width) = lengths, widths

    def inputs(make: Maker) -> list[Any]:
        k, v = make.randn(1, 1, keys, key_width), make.randn(1, 1, keys, value_width)
        extras = [make.randint(8, 1, keys) == 0, make.randint(3, queries, keys)] if padded_and_biased else []
        return [make.randn(1, 2, queries, key_width), k, v, mask(make, queries, keys), *extras]

    return Case(f"sparse_attention-{name}", _ours, _theirs, inputs, precision="matmul", **options)


CASES = [
    _case("window-64", _window, (512, 512), (64, 64), **_ALIGNED),
    _case("window-128", _window, (512, 512), (128, 128), **_ALIGNED),
    _case("odd", _scattered, (70, 131), (8, 19), padded_and_biased=True),
]
