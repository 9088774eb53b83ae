"""Sparse Adam: its step alone, and with the lookup and the backward pass before it."""

from __future__ import annotations

import importlib
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.bench.case import EAGER, FBGEMM, OURS, BenchError, Call, Case, Contender, Setup, Workload
from tilewright.bench.lookups import IDS, ROWS, WIDTH, Problem

# Large enough that a missing update fails the check of results, and that `eps` is not lost in float16.
LEARNING_RATE, EPS = 0.1, 1e-3


def _in_turn(step: Callable[[Tensor], object], batches: Tensor, weight: Tensor) -> Call:
    """The result is the rows of the first batch, which are gathered only for the check."""
    turns = itertools.cycle(batches)

    def call() -> Any:
        step(next(turns))
        return (weight.detach()[ids] for ids in batches[:1])

    return call


def _stepping(library: Any, weight: Tensor, batches: Tensor, grads: Tensor) -> Call:
    optimizer = library.optim.SparseAdam([weight], lr=LEARNING_RATE, eps=EPS)

    def step(ids: Tensor) -> None:
        weight.grad = torch.sparse_coo_tensor(ids[None], grads, weight.shape, check_invariants=False)
        optimizer.step()

    return _in_turn(step, batches, weight)


def _training(library: Any, problem: Problem) -> Call:
    table = library.nn.Embedding.from_pretrained(problem.table(), freeze=False, sparse=True)
    optimizer = library.optim.SparseAdam(table.parameters(), lr=LEARNING_RATE, eps=EPS)

    def step(ids: Tensor) -> None:
        optimizer.zero_grad()
        table(ids).backward(problem.grads)
        optimizer.step()

    return _in_turn(step, problem.batches, table.weight)


def _fbgemm_training(problem: Problem) -> Call:
    """Bags of one id. FBGEMM updates its table during the backward pass."""
    if not problem.grads.is_cpu or problem.grads.dtype != torch.float32:
        raise BenchError("FBGEMM is compared only on a CPU in float32")
    try:
        fbgemm = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    except (ImportError, OSError, AttributeError) as error:
        raise BenchError(f"fbgemm_gpu does not load with this torch: {error}") from None
    table = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(problem.rows, WIDTH, fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)],
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=LEARNING_RATE,
        eps=EPS,
        device="cpu",
    )
    weight = table.split_embedding_weights()[0].copy_(problem.table())
    offsets = torch.arange(len(problem.grads) + 1)
    return _in_turn(lambda ids: table(ids, offsets).backward(problem.grads), problem.batches, weight)


def _rowwise_adagrad(problem: Problem) -> Call:
    """What FBGEMM computes."""
    weight, squares = problem.table(), problem.grads.new_zeros(problem.rows, 1)

    def step(ids: Tensor) -> None:
        rows, which = ids.unique(return_inverse=True)
        grad = weight.new_zeros(len(rows), WIDTH).index_add_(0, which, problem.grads)
        squares[rows] += grad.square().mean(1, keepdim=True)
        weight[rows] -= LEARNING_RATE * grad / (squares[rows].sqrt() + EPS)

    return _in_turn(step, problem.batches, weight)


def _stepping_touched_rows(problem: Problem) -> Call:
    """Torch's step on a table of only the rows that some batch names, which spares a second large one."""
    rows, batches = problem.batches.unique(return_inverse=True)
    return _stepping(torch, problem.rows_of(rows), batches, problem.grads)


def step_alone(rows: int, count: int, is_zipf: bool, setup: Setup) -> Workload:
    problem = Problem(setup, rows, count, is_zipf)

    def prepare(library: Any) -> Call:
        return _stepping(library, problem.table(), problem.batches, problem.grads)

    if rows > ROWS:
        contenders = [Contender(OURS, partial(prepare, tw), reference=partial(_stepping_touched_rows, problem))]
    else:
        contenders = [Contender(OURS, partial(prepare, tw)), Contender(EAGER, partial(prepare, torch))]
    return Workload(contenders, bytes_moved=problem.moved_bytes(1))


def whole_step(is_zipf: bool, setup: Setup) -> Workload:
    problem = Problem(setup, ROWS, IDS, is_zipf)
    contenders = [
        Contender(OURS, partial(_training, tw, problem)),
        Contender(EAGER, partial(_training, torch, problem)),
        Contender(FBGEMM, partial(_fbgemm_training, problem), reference=partial(_rowwise_adagrad, problem)),
    ]
    return Workload(contenders, bytes_moved=problem.moved_bytes(2))


def _cases(ids: str, is_zipf: bool) -> list[Case]:
    def summary(rows: int) -> str:
        return f"{IDS:,} {ids} ids into {rows:,} x {WIDTH}"

    return [
        Case(f"sparse_adam-step-{ids}", summary(ROWS), partial(step_alone, ROWS, IDS, is_zipf)),
        Case(f"sparse_adam-10x-{ids}", summary(10 * ROWS), partial(step_alone, 10 * ROWS, IDS, is_zipf)),
        Case(f"sparse_adam-train-{ids}", f"{summary(ROWS)}, with lookup and backward", partial(whole_step, is_zipf)),
    ]


CASES = [
    *_cases("uniform", False),
    *_cases("zipf", True),
    Case("sparse_adam-step-small", f"256 ids into 10,000 x {WIDTH}", partial(step_alone, 10_000, 256, False)),
]
