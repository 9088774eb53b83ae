"""Layer, RMS and group norms."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.bench.case import Setup, Workload, forward_and_backward
from tilewright.bench.contenders import IMAGE_FORMATS, function_contenders

# name: function, rows, columns
ROWS = {
    "layer-768": ("layer_norm", 512, 768),
    "layer-1024": ("layer_norm", 4096, 1024),
    "rms-768": ("rms_norm", 512, 768),
    "rms-1024": ("rms_norm", 4096, 1024),
}
IMAGES, GROUPS = (8, 320, 32, 32), 32


def row_norm(function: str, rows: int, columns: int, setup: Setup, grad: bool) -> Workload:
    x = setup.randn(rows, columns, grad=grad)
    parameters = [setup.randn(columns, grad=grad) for _ in range(2 if function == "layer_norm" else 1)]
    ours, theirs = getattr(tw.ops, function), getattr(F, function)
    contenders = function_contenders(
        lambda x, *rest: ours(x, (columns,), *rest), lambda x, *rest: theirs(x, (columns,), *rest), [x, *parameters]
    )
    return Workload(contenders, bytes_moved=(5 if grad else 2) * x.nbytes)


def residual_norm(setup: Setup, grad: bool) -> Workload:
    """Only the norm is passed on, so a compiled forward pass need not write the sum, as ours does."""
    x, residual = (setup.randn(4096, 1024, grad=grad) for _ in range(2))
    contenders = function_contenders(
        lambda x, residual, weight: tw.ops.rms_norm(x, (1024,), weight, residual=residual)[0],
        lambda x, residual, weight: F.rms_norm(x + residual, (1024,), weight),
        [x, residual, setup.randn(1024, grad=grad)],
    )
    return Workload(contenders, bytes_moved=(7 if grad else 4) * x.nbytes)


def group_norm(memory_format: torch.memory_format, setup: Setup, grad: bool) -> Workload:
    x = setup.randn(*IMAGES).contiguous(memory_format=memory_format).requires_grad_(grad)
    contenders = function_contenders(
        lambda x, *rest: tw.ops.group_norm(x, GROUPS, *rest),
        lambda x, *rest: F.group_norm(x, GROUPS, *rest),
        [x, *(setup.randn(IMAGES[1], grad=grad) for _ in range(2))],
    )
    return Workload(contenders, bytes_moved=(5 if grad else 2) * x.nbytes)


_BUILDERS: list[tuple[str, str, Callable[[Setup, bool], Workload]]] = [
    *(
        (name, f"{function} of {rows} x {columns}", partial(row_norm, function, rows, columns))
        for name, (function, rows, columns) in ROWS.items()
    ),
    ("residual", "rms_norm of a sum, 4096 x 1024", residual_norm),
    *(
        (
            f"group-{name.lower()}",
            f"group_norm of 8 x 320 x 32 x 32 in {GROUPS} groups",
            partial(group_norm, memory_format),
        )
        for name, memory_format in sorted(IMAGE_FORMATS.items())
    ),
]
CASES = [case for name, summary, build in _BUILDERS for case in forward_and_backward(f"norm-{name}", summary, build)]
