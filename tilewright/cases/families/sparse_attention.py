"""Attention under a sparse mask."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.cases.case import as_leaves
from tilewright.cases.declaration import Operator, forward_and_backward
from tilewright.cases.maker import Maker
from tilewright.cases.plain_attention import plain_attention
from tilewright.cases.workload import EAGER, OURS, Call, Contender, Workload, call_of
from tilewright.ops.sparse import Pattern, attention, global_token_mask, sliding_window_mask
from tilewright.ops.sparse.attention_layouts import held_layout

# Of the benchmarks.
HEADS, LENGTH, WIDTH, WINDOW, SCATTERED_KEYS = 8, 4096, 64, 256, 16
_RATE = 0.25


def _operands(make: Maker, queries: int, keys: int, key_width: int, value_width: int) -> list[Tensor]:
    """Two query heads share a key head."""
    return [make.randn(1, 2, queries, key_width), *(make.randn(1, 1, keys, each) for each in (key_width, value_width))]


def _in_a_window(make: Maker, length: int, width: int) -> list[Any]:
    return [*_operands(make, length, length, width, width), sliding_window_mask(length, 100, device=make.device)]


def _padded_and_biased(make: Maker, queries: int, keys: int, *widths: int) -> list[Any]:
    """A global token, and about two more keys for each query. The bias holds integers, and so is a constant."""
    mask = global_token_mask(queries, 1, key_length=keys, device=make.device)
    mask = mask | Pattern.from_dense(make.randint(keys // 2, queries, keys) == 0)
    return [
        *_operands(make, queries, keys, *widths),
        mask,
        make.randint(8, 1, keys) == 0,
        make.randint(3, queries, keys),
    ]


def _allowed(mask: Pattern) -> Tensor:
    return mask.to_sparse(torch.ones(mask.nnz, device=mask.device)).to_dense() != 0


def _ours(q: Tensor, k: Tensor, v: Tensor, mask: Pattern, padding: Any = None, bias: Any = None) -> Any:
    bias = None if bias is None else bias.to(q.dtype)
    return attention(q, k, v, mask, key_padding_mask=padding, attn_mask=bias, enable_gqa=True)


def _theirs(q: Tensor, k: Tensor, v: Tensor, mask: Pattern, padding: Any = None, bias: Any = None) -> Tensor:
    allowed = _allowed(mask)
    if padding is not None:
        allowed = torch.where(allowed & ~padding[:, None, None], bias.to(q.dtype), -torch.inf)
    return F.scaled_dot_product_attention(q, k, v, allowed, enable_gqa=True)


def _seeded(make: Maker, length: int, width: int) -> list[Any]:
    mask = sliding_window_mask(length, 5, device=make.device)
    return [*_operands(make, length, length, width, width), mask, make.randint(2**62, 1)]


def _ours_with_dropout(q: Tensor, k: Tensor, v: Tensor, mask: Pattern, seed: Tensor) -> Any:
    operator = torch.ops.tilewright.sparse_attention_with_dropout
    return operator(q, k, v, None, None, held_layout([mask]), True, 1, [0, 0], None, seed, _RATE)[0]


def _theirs_with_dropout(q: Tensor, k: Tensor, v: Tensor, mask: Pattern, seed: Tensor) -> Tensor:
    return plain_attention(q, k, v, _allowed(mask), seed, dropout_p=_RATE)


def _block_by_block(bias: Tensor, block: int, inputs: list[Tensor], incoming: Tensor) -> Call:
    """Each block of queries with the blocks of keys that its window reaches."""
    behind = -(-(WINDOW - 1) // block)
    spans = [(max(0, last - behind), last + 1) for last in range(LENGTH // block)]
    biases = [bias.split(block)[stop - 1][:, first * block : stop * block].contiguous() for first, stop in spans]

    def reached(x: Tensor) -> list[Tensor]:
        if not x.requires_grad:
            return [x[:, :, first * block : stop * block] for first, stop in spans]
        # The gradient of each slice would be as large as the whole tensor.
        blocks = x.split(block, 2)
        return [torch.cat(blocks[first:stop], 2) for first, stop in spans]

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        parts = map(F.scaled_dot_product_attention, q.split(block, 2), reached(k), reached(v), biases)
        return torch.cat(list(parts), 2)

    return call_of(attend, inputs, incoming)


def _workload(make_mask: Callable[[Maker], Pattern], blocks: list[int], make: Maker, grad: bool) -> Workload:
    mask, inputs = make_mask(make), as_leaves([make.randn(1, HEADS, LENGTH, WIDTH) for _ in range(3)], grad)
    incoming = make.randn(1, HEADS, LENGTH, WIDTH)
    # PyTorch would make this from a bool mask in every call.
    bias = torch.where(_allowed(mask), 0.0, -torch.inf).to(make.dtype)
    contenders = [
        Contender(OURS, partial(call_of, attention, [*inputs, mask], incoming)),
        Contender(EAGER, partial(call_of, F.scaled_dot_product_attention, [*inputs, bias], incoming)),
        *(
            Contender("blockwise", partial(_block_by_block, bias, block, inputs, incoming), str(block))
            for block in blocks
        ),
    ]
    return Workload(contenders, flops=(3 if grad else 1) * 4 * HEADS * mask.nnz * WIDTH)


def _causal_window(make: Maker) -> Pattern:
    return sliding_window_mask(LENGTH, WINDOW, causal=True, device=make.device)


def _random_keys(make: Maker) -> Pattern:
    allowed = torch.zeros(LENGTH, LENGTH, dtype=torch.bool, device=make.device)
    return Pattern.from_dense(allowed.scatter_(1, make.randint(LENGTH, LENGTH, SCATTERED_KEYS), True))


WINDOWED = Operator(_ours, _theirs, _in_a_window, precision="matmul", needs_tensor_cores=True)
_SIZES = f"{HEADS} heads of {LENGTH} x {WIDTH}"

CASES = [
    Operator(_ours, _theirs, _padded_and_biased, precision="matmul").small("sparse_attention-odd", 70, 131, 8, 19),
    Operator(_ours_with_dropout, _theirs_with_dropout, _seeded, precision="matmul").small(
        "sparse_attention-odd-dropout", 21, 8
    ),
    WINDOWED.aligned("sparse_attention-window-64", 512, 64),
    WINDOWED.aligned("sparse_attention-window-128", 512, 128),
    *forward_and_backward(
        "sparse_attention-window",
        f"{_SIZES}, a causal window of {WINDOW}",
        partial(_workload, _causal_window, [64, 128, 256]),
    ),
    *forward_and_backward(
        "sparse_attention-scattered",
        f"{_SIZES}, {SCATTERED_KEYS} random keys a query",
        partial(_workload, _random_keys, []),
    ),
]
