"""Lookups in a large table. Their gradients are sparse."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.bench.case import Call, Contender, Setup, Workload, forward_and_backward
from tilewright.bench.contenders import function_contenders

ROWS, WIDTH, IDS, BAGS = 1_000_000, 64, 65_536, 4096


def _by_entries(contender: Contender) -> Contender:
    """Compares a sparse gradient by its values, which every contender gives in the order of the ids."""

    def entries(results: Any) -> Iterator[torch.Tensor]:
        return (result._values() if result.is_sparse else result for result in results)

    def prepare() -> Call:
        call = contender.prepare()
        return lambda: entries(call())

    return replace(contender, prepare=prepare)


def _workload(function: str, inputs: list[torch.Tensor], output_rows: int, **options: Any) -> Workload:
    weight = inputs[1]
    ours, theirs = (partial(getattr(library, function), **options) for library in (tw.ops, F))
    contenders = [_by_entries(contender) for contender in function_contenders(ours, theirs, inputs)]
    passes = 2 if weight.requires_grad else 1
    return Workload(contenders, bytes_moved=passes * (IDS + output_rows) * weight[0].nbytes)


def lookup(setup: Setup, grad: bool) -> Workload:
    return _workload("embedding", [setup.randint(ROWS, IDS), setup.randn(ROWS, WIDTH, grad=grad)], IDS, sparse=True)


def bags(mode: str, setup: Setup, grad: bool) -> Workload:
    offsets = setup.randint(IDS, BAGS).sort().values
    offsets[0] = 0
    inputs = [setup.randint(ROWS, IDS), setup.randn(ROWS, WIDTH, grad=grad), offsets]
    return _workload("embedding_bag", inputs, BAGS, mode=mode, sparse=mode != "max")


_LOOKUP = f"{IDS} ids into {ROWS} x {WIDTH}"
_BAGS = f"{_LOOKUP}, in {BAGS} bags of uneven length"
CASES = [
    *forward_and_backward("embedding-rows", _LOOKUP, lookup),
    *forward_and_backward("embedding-bag-sum", _BAGS, partial(bags, "sum")),
    # PyTorch has no sparse gradient for a maximum.
    forward_and_backward("embedding-bag-max", _BAGS, partial(bags, "max"))[0],
]
