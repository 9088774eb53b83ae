"""Activations, alone and fused with their neighbours."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.bench.case import Case, Setup, Workload, forward_and_backward
from tilewright.bench.contenders import function_contenders

ROWS, COLUMNS = 4096, 1024
SHAPE = f"{ROWS} x {COLUMNS}"
# More than any last-level cache holds.
LARGE_ROWS = 32768
SMALL_SIZE = 256


def activation(name: str, setup: Setup, grad: bool, rows: int = ROWS) -> Workload:
    x = setup.randn(rows, COLUMNS, grad=grad)
    contenders = function_contenders(getattr(tw.ops, name), getattr(F, name), [x])
    return Workload(contenders, bytes_moved=(5 if grad else 2) * x.nbytes)


def small_relu(setup: Setup) -> Workload:
    return Workload(function_contenders(tw.ops.relu, torch.relu, [setup.randn(SMALL_SIZE)]), host_bound=True)


def swiglu(setup: Setup, grad: bool) -> Workload:
    gate, up = setup.randn(ROWS, COLUMNS, grad=grad), setup.randn(ROWS, COLUMNS, grad=grad)
    contenders = function_contenders(tw.ops.swiglu, lambda gate, up: F.silu(gate) * up, [gate, up])
    return Workload(contenders, bytes_moved=(8 if grad else 3) * gate.nbytes)


def bias_gelu(setup: Setup, grad: bool) -> Workload:
    x, bias = setup.randn(ROWS, COLUMNS, grad=grad), setup.randn(COLUMNS, grad=grad)
    contenders = function_contenders(
        lambda x, bias: tw.ops.bias_act(x, bias, "gelu"), lambda x, bias: F.gelu(x + bias), [x, bias]
    )
    return Workload(contenders, bytes_moved=(5 if grad else 2) * x.nbytes)


CASES = [
    Case("elementwise-relu-small", f"{SMALL_SIZE} values: the cost of a call", small_relu),
    Case(
        "elementwise-relu-large", f"{LARGE_ROWS} x {COLUMNS}", partial(activation, "relu", grad=False, rows=LARGE_ROWS)
    ),
    *forward_and_backward("elementwise-relu", SHAPE, partial(activation, "relu")),
    *forward_and_backward("elementwise-gelu", SHAPE, partial(activation, "gelu")),
    *forward_and_backward("elementwise-silu", SHAPE, partial(activation, "silu")),
    *forward_and_backward("elementwise-swiglu", f"two of {SHAPE}", swiglu),
    *forward_and_backward("elementwise-bias-gelu", SHAPE, bias_gelu),
]
