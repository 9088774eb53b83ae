"""Every case and every peer, and how a user chooses among them."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence

from tilewright.bench.case import BLOCKWISE, CHUNKED, COMPILE, DCP, EAGER, FBGEMM, FLOAT32, SPCONV, BenchError, Case
from tilewright.bench.cases import (
    batch_norm,
    checkpoint,
    conv,
    elementwise,
    embedding,
    gemm,
    gemm16,
    hashing,
    linear,
    loss,
    models,
    norm,
    optim,
    pool,
    softmax,
    sparse_attention,
    sparse_conv,
    sparse_matrix,
    sparse_optim,
    train,
)
from tilewright.common.selection import select_by_name

FAMILIES = (
    train,
    models,
    gemm,
    gemm16,
    linear,
    conv,
    elementwise,
    softmax,
    norm,
    loss,
    pool,
    batch_norm,
    embedding,
    hashing,
    optim,
    sparse_matrix,
    sparse_optim,
    sparse_attention,
    sparse_conv,
    checkpoint,
)
CASES: list[Case] = [case for family in FAMILIES for case in family.CASES]
# Each peer, and the module that must be installed for it to run.
PEERS = {
    EAGER: "torch",
    COMPILE: "torch",
    CHUNKED: "torch",
    BLOCKWISE: "torch",
    DCP: "torch",
    FLOAT32: "torch",
    FBGEMM: "fbgemm_gpu",
    SPCONV: "spconv",
}


def select_cases(patterns: Sequence[str]) -> list[Case]:
    return select_by_name(CASES, patterns, BenchError)


def select_peers(choice: str) -> list[str]:
    """`choice` is names between commas, `none`, or `all` for every peer that is installed."""
    names = [name.strip().lower() for name in choice.split(",")]
    installed = [name for name, module in PEERS.items() if importlib.util.find_spec(module)]
    if names == ["all"]:
        return installed
    if names == ["none"]:
        return []
    for name in names:
        if name not in PEERS:
            raise BenchError(f"unknown peer {name!r}; use all, none, or some of {', '.join(PEERS)}")
        if name not in installed:
            raise BenchError(f"the peer {name} needs the module {PEERS[name]}, which is not installed")
    return names
