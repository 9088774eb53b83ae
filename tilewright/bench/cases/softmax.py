"""Softmax over the last dimension."""

from __future__ import annotations

from functools import partial

import torch.nn.functional as F

import tilewright as tw
from tilewright.bench.case import Setup, Workload, forward_and_backward
from tilewright.bench.contenders import function_contenders

# name: function, rows, columns
SHAPES = {
    "1024": ("softmax", 4096, 1024),
    "narrow": ("softmax", 65536, 64),
    "vocabulary": ("softmax", 128, 50257),
    "log-1024": ("log_softmax", 4096, 1024),
}


def softmax(function: str, rows: int, columns: int, setup: Setup, grad: bool) -> Workload:
    x = setup.randn(rows, columns, grad=grad)
    ours, theirs = (partial(getattr(library, function), dim=-1) for library in (tw.ops, F))
    return Workload(function_contenders(ours, theirs, [x]), bytes_moved=(5 if grad else 2) * x.nbytes)


CASES = [
    case
    for name, (function, rows, columns) in SHAPES.items()
    for case in forward_and_backward(
        f"softmax-{name}", f"{function} of {rows} x {columns}", partial(softmax, function, rows, columns)
    )
]
