"""Losses."""

from __future__ import annotations

from functools import partial

import torch.nn.functional as F

import tilewright as tw
from tilewright.bench.case import Setup, Workload, forward_and_backward
from tilewright.bench.contenders import function_contenders

# name: rows, classes
SHAPES = {"mnist": (64, 10), "1000": (4096, 1000), "vocabulary": (256, 50257)}


def cross_entropy(rows: int, classes: int, setup: Setup, grad: bool) -> Workload:
    logits, targets = setup.randn(rows, classes, grad=grad), setup.randint(classes, rows)
    contenders = function_contenders(tw.ops.cross_entropy, F.cross_entropy, [logits, targets])
    return Workload(contenders, bytes_moved=(3 if grad else 1) * logits.nbytes)


CASES = [
    case
    for name, (rows, classes) in SHAPES.items()
    for case in forward_and_backward(
        f"loss-cross-entropy-{name}", f"{rows} rows, {classes} classes", partial(cross_entropy, rows, classes)
    )
]
