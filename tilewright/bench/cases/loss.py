"""Losses."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.bench.case import CHUNKED, EAGER, OURS, Call, Case, Contender, Setup, Workload, forward_and_backward
from tilewright.bench.contenders import Function, function_contenders

# name: rows, classes
SHAPES = {"mnist": (64, 10), "1000": (4096, 1000), "vocabulary": (256, 50257)}


def cross_entropy(rows: int, classes: int, setup: Setup, grad: bool) -> Workload:
    logits, targets = setup.randn(rows, classes, grad=grad), setup.randint(classes, rows)
    contenders = function_contenders(tw.ops.cross_entropy, F.cross_entropy, [logits, targets])
    return Workload(contenders, bytes_moved=(3 if grad else 1) * logits.nbytes)


def _apart(x: torch.Tensor, weight: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(F.linear(x, weight), targets)


def _torchs_chunked() -> Function:
    library: Any = torch.nn
    if not hasattr(library, "LinearCrossEntropyOptions"):
        raise RuntimeError("linear_cross_entropy came with torch 2.13")
    return partial(library.functional.linear_cross_entropy, options=library.LinearCrossEntropyOptions())


def linear_cross_entropy(rows: int, features: int, classes: int, setup: Setup) -> Workload:
    leaves = setup.randn(rows, features, grad=True), setup.randn(classes, features, scale=features**-0.5, grad=True)
    targets = setup.randint(classes, rows)

    def both_passes(function: Function) -> Call:
        def call() -> tuple[torch.Tensor, ...]:
            loss = function(*leaves, targets)
            return loss, *torch.autograd.grad(loss, leaves)

        return call

    contenders = [
        Contender(OURS, partial(both_passes, tw.ops.linear_cross_entropy)),
        Contender(EAGER, partial(both_passes, _apart)),
        Contender(CHUNKED, lambda: both_passes(_torchs_chunked())),
    ]
    sizes = {"logits": rows * classes * setup.dtype.itemsize, "weight": leaves[1].nbytes}
    flops = 3 * 2 * rows * features * classes
    return Workload(contenders, flops=flops, is_slow=True, measures_memory=True, memory_landmarks=sizes)


CASES = [
    case
    for name, (rows, classes) in SHAPES.items()
    for case in forward_and_backward(
        f"loss-cross-entropy-{name}", f"{rows} rows, {classes} classes", partial(cross_entropy, rows, classes)
    )
] + [
    Case(
        "loss-linear-cross-entropy-fwdbwd",
        "4096 tokens, width 768, 50257 classes, with gradients",
        partial(linear_cross_entropy, 4096, 768, 50257),
    )
]
