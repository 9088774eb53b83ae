"""Sparse optimizers and clipping.

A checked optimizer's result is its table after two steps. Sparse Adam's step is timed alone, and with the lookup and
the backward pass before it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import tilewright as tw
from tilewright.cases.case import ALL_DTYPES, BFLOAT16, FLOAT32, Case
from tilewright.cases.declaration import Operator, benchmark
from tilewright.cases.lookups import IDS, ROWS, WIDTH, Problem, fbgemm_tables, rowwise_adagrad_step
from tilewright.cases.maker import Maker
from tilewright.cases.sparse_gradients import dense_gradient, table_and_gradient, with_gradient
from tilewright.cases.workload import EAGER, OURS, Call, Contender, Workload
from tilewright.kernels.tiling.sizes import accumulator_dtype

# A large eps keeps the step from hanging on the sign of a sum near zero.
_LR, _BETAS, _EPS, _DECAY = 0.1, (0.9, 0.99), 0.1, 0.1
# Large enough that it is not lost in float16.
_TIMED_EPS = 1e-3


def _our_steps(optimizer_class: Callable[..., Any], weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    table = with_gradient(weight, ids, rows)
    optimizer = optimizer_class([table], _LR, _BETAS, _EPS, weight_decay=_DECAY)
    optimizer.step()
    optimizer.step()
    return table


def _operator_steps(weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    table = weight.clone()
    mean, square = (torch.zeros_like(table, dtype=accumulator_dtype(table.dtype)) for _ in range(2))
    for step in (1, 2):
        tw.ops.sparse_adam_(
            table, mean, square, ids, rows, step=step, lr=_LR, betas=_BETAS, eps=_EPS, weight_decay=_DECAY
        )
    return table


def _stated_steps(rmsprop: bool, weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    """PyTorch has no twin with weight decay, float32 moments or RMSprop, so this states the formulas."""
    grad, (beta1, beta2) = dense_gradient(weight, ids, rows), _BETAS
    touched = torch.zeros_like(weight, dtype=torch.bool).index_fill_(0, ids, True)
    mean, square = torch.zeros_like(grad), torch.zeros_like(grad)
    for step in (1, 2):
        square = beta2 * square + (1 - beta2) * grad * grad
        if rmsprop:
            change = mean = beta1 * mean + _LR * grad / (square + _EPS).sqrt()
        else:
            mean = beta1 * mean + (1 - beta1) * grad
            change = _LR * (1 - beta2**step) ** 0.5 / (1 - beta1**step) * mean / (square.sqrt() + _EPS)
        updated = weight.to(grad.dtype) * (1 - _LR * _DECAY) - change
        weight = torch.where(touched, updated.to(weight.dtype), weight)
    return weight


def _our_clipping(order: float, weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    table, dense = with_gradient(weight, ids, rows), weight.clone()
    dense.grad = dense_grad = weight.clone()
    tw.optim.clip_grad_norm_([table, dense], 1.0, order)
    assert table.grad is not None
    return torch.cat([table.grad._values(), dense_grad])


def _stated_clipping(order: float, weight: Tensor, ids: Tensor, rows: Tensor) -> Tensor:
    grad = dense_gradient(weight, ids, rows)
    norm = torch.linalg.vector_norm(torch.cat([grad, weight.to(grad.dtype)]), order)
    return (torch.cat([rows, weight]).to(grad.dtype) / (norm + 1e-6)).to(weight.dtype)


def _in_turn(step: Callable[[Tensor], object], batches: Tensor, weight: Tensor) -> Call:
    """The result is the rows of the first batch, which are gathered only for the check."""
    turns = itertools.cycle(batches)

    def call() -> Any:
        step(next(turns))
        return (weight.detach()[ids] for ids in batches[:1])

    return call


def _stepping(library: Any, weight: Tensor, batches: Tensor, grads: Tensor) -> Call:
    optimizer = library.optim.SparseAdam([weight], lr=_LR, eps=_TIMED_EPS)

    def step(ids: Tensor) -> None:
        weight.grad = torch.sparse_coo_tensor(ids[None], grads, weight.shape, check_invariants=False)
        optimizer.step()

    return _in_turn(step, batches, weight)


def _training(library: Any, problem: Problem) -> Call:
    table = library.nn.Embedding.from_pretrained(problem.table(), freeze=False, sparse=True)
    optimizer = library.optim.SparseAdam(table.parameters(), lr=_LR, eps=_TIMED_EPS)

    def step(ids: Tensor) -> None:
        optimizer.zero_grad()
        table(ids).backward(problem.grads)
        optimizer.step()

    return _in_turn(step, problem.batches, table.weight)


def _fbgemm_training(problem: Problem) -> Call:
    """Bags of one id. FBGEMM updates its table during the backward pass."""
    table, (weight,) = fbgemm_tables([problem.table()], _LR, _TIMED_EPS)
    offsets = torch.arange(len(problem.grads) + 1)
    return _in_turn(lambda ids: table(ids, offsets).backward(problem.grads), problem.batches, weight)


def _rowwise_adagrad(problem: Problem) -> Call:
    weight, squares = problem.table(), problem.grads.new_zeros(problem.rows, 1)
    step = partial(rowwise_adagrad_step, weight, squares, grads=problem.grads, lr=_LR, eps=_TIMED_EPS)
    return _in_turn(step, problem.batches, weight)


def _stepping_touched_rows(problem: Problem) -> Call:
    """Torch's step on a table of only the rows that some batch names, which spares a second large one."""
    rows, batches = problem.batches.unique(return_inverse=True)
    return _stepping(torch, problem.rows_of(rows), batches, problem.grads)


def _step_alone(rows: int, count: int, is_zipf: bool, make: Maker) -> Workload:
    problem = Problem(make, rows, count, is_zipf)

    def prepare(library: Any) -> Call:
        return _stepping(library, problem.table(), problem.batches, problem.grads)

    if rows > ROWS:
        contenders = [Contender(OURS, partial(prepare, tw), reference=partial(_stepping_touched_rows, problem))]
    else:
        contenders = [Contender(OURS, partial(prepare, tw)), Contender(EAGER, partial(prepare, torch))]
    return Workload(contenders, bytes_moved=problem.moved_bytes(1))


def _whole_step(is_zipf: bool, make: Maker) -> Workload:
    problem = Problem(make, ROWS, IDS, is_zipf)
    contenders = [
        Contender(OURS, partial(_training, tw, problem)),
        Contender(EAGER, partial(_training, torch, problem)),
        Contender("fbgemm", partial(_fbgemm_training, problem), reference=partial(_rowwise_adagrad, problem)),
    ]
    return Workload(contenders, bytes_moved=problem.moved_bytes(2))


def _benchmarks(ids: str, is_zipf: bool) -> list[Case]:
    usual, tenfold = (f"{IDS:,} {ids} ids into {rows:,} x {WIDTH}" for rows in (ROWS, 10 * ROWS))
    return [
        benchmark(f"sparse_adam-step-{ids}", usual, partial(_step_alone, ROWS, IDS, is_zipf)),
        benchmark(f"sparse_adam-10x-{ids}", tenfold, partial(_step_alone, 10 * ROWS, IDS, is_zipf)),
        benchmark(f"sparse_adam-train-{ids}", f"{usual}, with lookup and backward", partial(_whole_step, is_zipf)),
    ]


_declare = partial(Operator, inputs=table_and_gradient, derivatives=0, is_traceable=False)


def _optimizer(kind: Callable[..., Any], rmsprop: bool = False) -> Operator:
    return _declare(partial(_our_steps, kind), partial(_stated_steps, rmsprop))


def _clipping(order: float) -> Operator:
    return _declare(partial(_our_clipping, order), partial(_stated_clipping, order))


def _checks(name: str, operator: Operator, **small: Any) -> list[Case]:
    large = operator.aligned(f"{name}-large", 16384, 64, 16384, dtypes=FLOAT32 + BFLOAT16)
    return [operator.small(f"{name}-odd", 37, 5, 330, **small), large]


CASES = [
    *_checks("sparse_adam", _optimizer(tw.optim.SparseAdam), dtypes=ALL_DTYPES),
    _declare(_operator_steps, partial(_stated_steps, False)).small("sparse_adam-operator-odd", 7, 5, 19),
    *_checks("sparse_adam-async", _optimizer(tw.optim.SparseAdamAsync)),
    *_checks("sparse_adam-rmsprop", _optimizer(partial(tw.optim.SparseAdamAsync, sparse_rmsprop=True), rmsprop=True)),
    *_checks("clip_grad_norm", _clipping(2.0), dtypes=ALL_DTYPES),
    *(_clipping(order).small(f"clip_grad_norm-order-{order}", 37, 5, 330) for order in (3, torch.inf)),
    *_benchmarks("uniform", False),
    *_benchmarks("zipf", True),
    benchmark("sparse_adam-step-small", f"256 ids into 10,000 x {WIDTH}", partial(_step_alone, 10_000, 256, False)),
]
