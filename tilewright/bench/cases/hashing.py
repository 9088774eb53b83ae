"""The price of raw keys: a hashed lookup, against PyTorch's plain one that is given the row numbers."""

from __future__ import annotations

import itertools
from functools import partial

import torch

import tilewright as tw
from tilewright.bench.case import EAGER, OURS, Call, Case, Contender, Setup, Workload
from tilewright.bench.lookups import IDS, ROWS, WIDTH, Problem

# Odd, so that distinct rows get distinct keys, spread over all 64 bits.
_SPREAD = 0x61C8864680B583EB


def lookup(is_zipf: bool, training: bool, setup: Setup) -> Workload:
    problem = Problem(setup, ROWS, IDS, is_zipf)

    def in_turn(table: torch.nn.Module, batches: torch.Tensor) -> Call:
        turns = itertools.cycle(batches)
        return lambda: (table(next(turns)),)

    def hashed() -> Call:
        table = tw.nn.HashEmbedding(WIDTH, capacity=ROWS, device=setup.device, dtype=setup.dtype)
        table.insert(torch.arange(ROWS) * _SPREAD, problem.table())
        return in_turn(table.train(training).requires_grad_(training), problem.batches * _SPREAD)

    def plain() -> Call:
        return in_turn(torch.nn.Embedding.from_pretrained(problem.table(), not training, sparse=True), problem.batches)

    return Workload([Contender(OURS, hashed), Contender(EAGER, plain)], bytes_moved=2 * problem.grads.nbytes)


CASES = [
    Case(
        f"hash-{mode}-{ids}",
        f"{IDS:,} {ids} keys of {ROWS:,} x {WIDTH}",
        partial(lookup, ids == "zipf", mode == "train"),
    )
    for mode in ("eval", "train")
    for ids in ("uniform", "zipf")
]
