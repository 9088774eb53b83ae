"""Attention under a sparse mask."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.bench.case import BLOCKWISE, EAGER, OURS, Call, Contender, Setup, Workload, forward_and_backward
from tilewright.bench.contenders import Function

HEADS, LENGTH, WIDTH, WINDOW = 8, 4096, 64, 256
BLOCKS = (64, 128, 256)
SCATTERED_KEYS = 16


def _as_bias(allowed: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """PyTorch would make this from a bool mask in every call."""
    return torch.zeros_like(allowed, dtype=dtype).masked_fill_(~allowed, -torch.inf)


def _block_by_block(allowed: torch.Tensor, block: int, dtype: torch.dtype) -> Function:
    """Each block of queries with the blocks of keys that its window reaches."""
    behind = -(-(WINDOW - 1) // block)
    spans = [(max(0, last - behind), last + 1) for last in range(LENGTH // block)]
    biases = [_as_bias(allowed.split(block)[stop - 1][:, first * block : stop * block], dtype) for first, stop in spans]

    def reached(x: torch.Tensor) -> list[torch.Tensor]:
        if not x.requires_grad:
            return [x[:, :, first * block : stop * block] for first, stop in spans]
        # The gradient of each slice would be as large as the whole tensor.
        blocks = x.split(block, 2)
        return [torch.cat(blocks[first:stop], 2) for first, stop in spans]

    def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        parts = map(F.scaled_dot_product_attention, q.split(block, 2), reached(k), reached(v), biases)
        return torch.cat(list(parts), 2)

    return attend


def _workload(mask: tw.ops.sparse.Pattern, blocks: tuple[int, ...], setup: Setup, grad: bool) -> Workload:
    inputs = [setup.randn(1, HEADS, LENGTH, WIDTH, grad=grad) for _ in range(3)]
    incoming = setup.randn(1, HEADS, LENGTH, WIDTH)
    allowed = mask.to_sparse(torch.ones(mask.nnz, device=setup.device)).to_dense() != 0

    def prepare(make: Callable[[], Function]) -> Call:
        function = make()

        def call() -> tuple[torch.Tensor, ...]:
            out = function(*inputs)
            return (out, *torch.autograd.grad(out, inputs, incoming)) if grad else (out,)

        return call

    def masked() -> Function:
        return partial(F.scaled_dot_product_attention, attn_mask=_as_bias(allowed, setup.dtype))

    contenders = [
        Contender(OURS, partial(prepare, lambda: partial(tw.ops.sparse.attention, mask=mask))),
        Contender(EAGER, partial(prepare, masked)),
        *(
            Contender(BLOCKWISE, partial(prepare, partial(_block_by_block, allowed, block, setup.dtype)), str(block))
            for block in blocks
        ),
    ]
    return Workload(contenders, flops=(3 if grad else 1) * 4 * HEADS * mask.nnz * WIDTH)


def window(setup: Setup, grad: bool) -> Workload:
    mask = tw.ops.sparse.sliding_window_mask(LENGTH, WINDOW, causal=True, device=setup.device)
    return _workload(mask, BLOCKS, setup, grad)


def scattered(setup: Setup, grad: bool) -> Workload:
    allowed = torch.zeros(LENGTH, LENGTH, dtype=torch.bool, device=setup.device)
    allowed.scatter_(1, setup.randint(LENGTH, LENGTH, SCATTERED_KEYS), True)
    return _workload(tw.ops.sparse.Pattern.from_dense(allowed), (), setup, grad)


_SIZES = f"{HEADS} heads of {LENGTH} x {WIDTH}"
CASES = [
    *forward_and_backward("sparse_attention-window", f"{_SIZES}, a causal window of {WINDOW}", window),
    *forward_and_backward("sparse_attention-scattered", f"{_SIZES}, {SCATTERED_KEYS} random keys a query", scattered),
]
