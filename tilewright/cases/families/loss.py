"""Cross-entropy, alone and fused with the linear layer before it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import ops
from tilewright.cases.case import ALL_DTYPES, as_leaves
from tilewright.cases.declaration import Operator, benchmark, passes
from tilewright.cases.maker import Maker
from tilewright.cases.workload import EAGER, OURS, Call, Contender, Workload, call_of
from tilewright.ops.linear_cross_entropy_options import Options


def _logits(make: Maker, shape: tuple[int, ...], soft: bool = False, weighted: bool = False) -> list[Tensor]:
    inputs = [make.randn(*shape), make.randn(*shape).abs() if soft else make.randint(shape[1], shape[0], *shape[2:])]
    return [*inputs, (torch.arange(shape[1], device=make.device) % 4 + 1).to(make.dtype)] if weighted else inputs


def _layer(make: Maker, rows: int, features: int, classes: int) -> list[Tensor]:
    matrix = make.randn(classes, features, scale=features**-0.5)
    return [make.randn(rows, features), matrix, make.randint(classes, rows), make.randn(classes)]


def _in_two_chunks(x: Tensor, matrix: Tensor, labels: Tensor, bias: Tensor, **settings: Any) -> Tensor:
    options = Options(batch_chunk_size=len(x) // 2)
    return ops.linear_cross_entropy(x, matrix, labels, linear_bias=bias, options=options, **settings)


def _apart(x: Tensor, matrix: Tensor, labels: Tensor, bias: Tensor | None = None, **settings: Any) -> Tensor:
    return F.cross_entropy(F.linear(x, matrix, bias), labels, **settings)


def fused_against_apart(rows: int, features: int, classes: int, make: Maker) -> Workload:
    inputs = as_leaves(_layer(make, rows, features, classes)[:3], grad=True)

    def torchs_chunked() -> Call:
        library: Any = torch.nn
        if not hasattr(library, "LinearCrossEntropyOptions"):
            raise RuntimeError("linear_cross_entropy came with torch 2.13")
        options = library.LinearCrossEntropyOptions()
        return call_of(partial(library.functional.linear_cross_entropy, options=options), inputs)

    contenders = [
        Contender(OURS, partial(call_of, ops.linear_cross_entropy, inputs)),
        Contender(EAGER, partial(call_of, _apart, inputs)),
        Contender("chunked", torchs_chunked),
    ]
    sizes = {"logits": rows * classes * make.dtype.itemsize, "weight": inputs[1].nbytes}
    flops = 3 * 2 * rows * features * classes
    return Workload(contenders, flops=flops, is_slow=True, measures_memory=True, memory_landmarks=sizes)


# The weights of the classes take no gradient.
LOSS = Operator(ops.cross_entropy, F.cross_entropy, _logits, "{} logits", bytes_moved=passes(1, 3), constants=[2])
SMOOTHED = LOSS.using(label_smoothing=0.1)
FUSED = Operator(_in_two_chunks, _apart, _layer, precision="matmul")

CASES = [
    LOSS.small("cross_entropy-odd", (64, 10), dtypes=ALL_DTYPES),
    LOSS.small("cross_entropy-odd-rows", (601, 5)),
    SMOOTHED.using(ignore_index=2, reduction="none").small("cross_entropy-odd-pixels", (3, 5, 7, 2), False, True),
    SMOOTHED.using(reduction="sum").small("cross_entropy-odd-probabilities", (9, 33), True, True),
    SMOOTHED.small("cross_entropy-odd-twice", (9, 33), False, True, derivatives=2),
    FUSED.small("linear_cross_entropy-odd", 38, 9, 33),
    FUSED.using(reduction="none").small("linear_cross_entropy-unreduced", 38, 9, 33),
    LOSS.aligned("cross_entropy-classes", (1024, 1024)),
    LOSS.aligned("cross_entropy-vocabulary", (32, 50304)),
    LOSS.aligned("cross_entropy-probabilities", (1024, 1024), True),
    FUSED.aligned("linear_cross_entropy-vocabulary", 256, 128, 4096),
    *LOSS.benchmarks("loss-cross-entropy-mnist", (64, 10)),
    *LOSS.benchmarks("loss-cross-entropy-1000", (4096, 1000)),
    *LOSS.benchmarks("loss-cross-entropy-vocabulary", (256, 50257)),
    benchmark(
        "loss-linear-cross-entropy-fwdbwd",
        "4096 tokens, width 768, 50257 classes, with gradients",
        partial(fused_against_apart, 4096, 768, 50257),
    ),
]
