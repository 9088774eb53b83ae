"""Scaled dot-product attention."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import ops
from tilewright.cases.case import ALL_DTYPES, BFLOAT16, FLOAT32, as_leaves
from tilewright.cases.declaration import Operator, benchmark, forward_and_backward
from tilewright.cases.dropout_masks import first_seed, reseeded
from tilewright.cases.maker import Maker
from tilewright.cases.plain_attention import plain_attention
from tilewright.cases.workload import COMPILE, EAGER, OURS, Call, Contender, Function, Workload, call_of
from tilewright.kernels.dense.attention.plans import attention_tile
from tilewright.kernels.shared.attention.plans import attention_method
from tilewright.ops.attention import seeded_attention

# Samples, query heads, key heads, queries, keys and width.
Sizes = tuple[int, int, int, int, int, int]
_RATE = 0.1


def _operands(make: Maker, sizes: Sizes) -> list[Any]:
    """Each token's heads lie side by side, as a projection leaves them."""
    batch, heads, key_heads, queries, keys, width = sizes
    shapes = (queries, heads), (keys, key_heads), (keys, key_heads)
    return [make.randn(batch, *shape, width).transpose(1, 2) for shape in shapes]


def _contiguous(make: Maker, sizes: Sizes) -> list[Any]:
    return [x.contiguous() for x in _operands(make, sizes)]


def _padded(make: Maker, sizes: Sizes) -> list[Any]:
    """The samples' lengths run from a half to the whole."""
    lengths = torch.linspace(sizes[4] / 2, sizes[4], sizes[0], device=make.device)
    return [*_operands(make, sizes), torch.arange(sizes[4], device=make.device) < lengths.view(-1, 1, 1, 1)]


def _biased(make: Maker, sizes: Sizes) -> list[Any]:
    return [*_contiguous(make, sizes), make.randn(1, sizes[1], *sizes[3:5])]


def _seeded(make: Maker, sizes: Sizes) -> list[Any]:
    return [*_contiguous(make, sizes), None, make.randint(2**62, 1)]


def _flops(q: Tensor, k: Tensor, *_: Any, is_causal: bool = False, **__: Any) -> int:
    """The backward pass counts as five products, one of which finds the scores again."""
    return (7 if q.requires_grad else 2) * 2 * q.numel() * k.shape[2] // (2 if is_causal else 1)


def _with_dropout(*inputs: Tensor) -> Tensor:
    return seeded_attention(*inputs, _RATE, False, None, None, None)[0]


def _operator(inputs: Any, ours: Function | None = None, theirs: Function | None = None, **traits: Any) -> Operator:
    ours = ours or partial(ops.scaled_dot_product_attention, enable_gqa=True)
    theirs = theirs or partial(F.scaled_dot_product_attention, enable_gqa=True)
    summary = "{} (samples, heads, key heads, queries, keys, width)"
    return Operator(ours, theirs, inputs, summary, **{"precision": "matmul", "flops": _flops} | traits)


def _dropout_workload(sizes: Sizes, make: Maker, grad: bool) -> Workload:
    inputs, incoming = as_leaves(_operands(make, sizes), grad), _operands(make, sizes)[0]

    def prepare(function: Function) -> Call:
        return reseeded(call_of(partial(function, dropout_p=_RATE), inputs, incoming), make.device)

    reference = partial(prepare, partial(plain_attention, seed=first_seed(incoming)))
    contenders = [
        Contender(OURS, partial(prepare, ops.scaled_dot_product_attention), reference=reference),
        Contender(EAGER, partial(prepare, F.scaled_dot_product_attention)),
    ]
    return Workload(contenders, flops=_flops(*inputs))


def _memory_workload(length: int, make: Maker) -> Workload:
    workload = CAUSAL.benchmark("attention", (1, 4, 4, length, length, 64), derivatives=1).workload(make)
    sizes = {"query": 4 * length * 64 * make.dtype.itemsize, "scores": 4 * length**2 * make.dtype.itemsize}
    contenders = [each for each in workload.contenders if each.name != COMPILE]
    return dataclasses.replace(workload, contenders=contenders, measures_memory=True, memory_landmarks=sizes)


@contextmanager
def _by_descriptors() -> Iterator[None]:
    with attention_tile.pinned(described=True, n=32, edge=32):
        yield


PLAIN, PADDED, BIASED = _operator(_operands), _operator(_padded), _operator(_biased)
CAUSAL = PLAIN.using(is_causal=True)
CAPPED = _operator(_contiguous, theirs=plain_attention).using(window=20, softcap=3.0)
DROPPED = _operator(_seeded, _with_dropout, partial(plain_attention, dropout_p=_RATE))
DECODING = _operator(_contiguous, flops=None, bytes_moved=lambda q, k, v: k.nbytes + v.nbytes)
_on_tensor_cores = partial(Operator.aligned, needs_tensor_cores=True)

CASES = [
    CAUSAL.small("attention-odd", (1, 2, 1, 70, 75, 8), dtypes=ALL_DTYPES),
    PADDED.small("attention-odd-padded", (2, 1, 1, 9, 70, 8)),
    BIASED.small("attention-odd-biased", (2, 1, 1, 9, 21, 8)),
    CAPPED.small("attention-odd-capped", (1, 1, 1, 40, 35, 8)),
    DROPPED.small("attention-odd-dropout", (1, 2, 2, 9, 21, 8)),
    DECODING.small("attention-odd-split", (1, 2, 1, 1, 140, 8), pins=partial(attention_method.pinned, splits=2)),
    CAUSAL.small("attention-odd-described", (1, 1, 1, 40, 35, 8), dtypes=BFLOAT16, pins=_by_descriptors),
    _on_tensor_cores(CAUSAL, "attention-causal-64", (2, 12, 3, 1088, 1088, 64)),
    _on_tensor_cores(CAUSAL, "attention-causal-128", (9, 4, 4, 512, 512, 128)),
    _on_tensor_cores(PLAIN, "attention-256", (1, 2, 2, 256, 256, 256)),
    _on_tensor_cores(PADDED, "attention-padded", (2, 4, 4, 256, 256, 64)),
    _on_tensor_cores(BIASED, "attention-biased", (2, 4, 4, 256, 256, 64)),
    _on_tensor_cores(DROPPED, "attention-dropout", (2, 4, 4, 256, 256, 64)),
    _on_tensor_cores(DECODING, "attention-decoding", (1, 8, 2, 1, 2048, 128), derivatives=0),
    _on_tensor_cores(CAUSAL, "attention-64-bit", (520, 16, 16, 4096, 4096, 64), compile_only=True),
    CAUSAL.unaligned("attention-wide-float32", (1, 2, 1, 100, 100, 256), dtypes=FLOAT32),
    *CAUSAL.benchmarks("attention-causal", (2, 12, 12, 1024, 1024, 64)),
    *CAUSAL.benchmarks("attention-causal-short", (2, 12, 12, 256, 256, 64)),
    *CAUSAL.benchmarks("attention-grouped", (1, 9, 3, 512, 512, 64)),
    *CAUSAL.benchmarks("attention-grouped-128", (1, 8, 2, 1024, 1024, 128)),
    *PLAIN.benchmarks("attention-vit", (8, 3, 3, 197, 197, 64)),
    *PADDED.benchmarks("attention-padded", (8, 12, 12, 512, 512, 64)),
    *PADDED.benchmarks("attention-padded-short", (16, 12, 12, 128, 128, 32)),
    *BIASED.benchmarks("attention-learned-bias", (4, 8, 8, 512, 512, 64)),
    *forward_and_backward(
        "attention-dropout", "4 x 12 heads of 512 x 64", partial(_dropout_workload, (4, 12, 12, 512, 512, 64))
    ),
    *forward_and_backward(
        "attention-dropout-short", "16 x 12 heads of 128 x 32", partial(_dropout_workload, (16, 12, 12, 128, 128, 32))
    ),
    DECODING.benchmark("attention-decoding-64", (1, 12, 12, 1, 4096, 64)),
    DECODING.benchmark("attention-decoding-128", (1, 32, 32, 1, 4096, 128)),
    DECODING.benchmark("attention-decoding-grouped", (1, 32, 8, 1, 4096, 128)),
    *(
        benchmark(f"attention-memory-{length}", f"4 causal heads of {length} x 64", partial(_memory_workload, length))
        for length in (1024, 10240)
    ),
]
